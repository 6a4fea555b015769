// Calls the API as the chosen app, with the key that this tab has been given.
export class Refused extends Error {}

export const chosenApp = () => new URLSearchParams(location.search).get("app") ?? "";

export async function fetched(path, parameters = {}) {
  const key = sessionStorage.getItem("goalstream.key");
  const headers = key ? { Authorization: `Bearer ${key.replace(/[^!-~]/g, "?")}` } : {};
  const search = new URLSearchParams({ app: chosenApp(), ...parameters });
  const reply = await fetch(`${path}?${search}`, { headers, signal: AbortSignal.timeout(10000) });
  if (reply.ok || path === "healthz") return reply;
  const { error } = await reply.json();
  throw reply.status === 401 || reply.status === 403 ? new Refused(error) : new Error(error);
}

export const get = async (path, parameters) => (await fetched(path, parameters)).json();
