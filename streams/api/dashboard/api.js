// Calls the API as the chosen app, with the key that this tab has been given.
const KEY = "goalstream.key";
// A command waits up to 10 s for the workers, and then answers that it is pending.
const TIMEOUT_MS = { GET: 10000, POST: 20000 };

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (secret) => sessionStorage.setItem(KEY, secret),
  clear: () => sessionStorage.removeItem(KEY),
};

// The app and the time range are in the address, so that a link shows what its sender saw.
export const setting = (name) => new URLSearchParams(location.search).get(name) ?? "";

export function changeSettings(changes) {
  const settings = new URLSearchParams(location.search);
  for (const [name, value] of Object.entries(changes)) {
    if (value) settings.set(name, value);
    else settings.delete(name);
  }
  const address = `${location.pathname}${settings.size ? "?" : ""}${settings}${location.hash}`;
  history.replaceState(history.state, "", address);
}

export const chosenApp = () => setting("app") || "default";

export async function request(path, parameters = {}, body) {
  const method = body ? "POST" : "GET";
  // A header can hold only ASCII, and no key has anything else.
  const headers = key.get() ? { Authorization: `Bearer ${key.get().replace(/[^!-~]/g, "?")}` } : {};
  const search = new URLSearchParams({ app: chosenApp(), ...parameters });
  const signal = AbortSignal.timeout(TIMEOUT_MS[method]);
  const reply = await fetch(`${path}?${search}`, { method, headers, signal, body: JSON.stringify(body) }).catch(() => {
    throw new ApiError("the server does not answer");
  });
  // A proxy's error page is not JSON.
  const isJson = reply.headers.get("Content-Type")?.includes("json");
  if (reply.ok || (path === "healthz" && isJson)) return reply;
  throw new ApiError(isJson ? (await reply.json()).error : "the server does not answer", reply.status);
}

export const get = async (path, parameters) => (await request(path, parameters)).json();
export const post = async (path, body) => (await request(path, {}, body)).json();
