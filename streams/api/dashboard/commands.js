// Asks before an operator's command is given, and says what came of it.
import { post } from "./api.js";
import { button, fill, form, h } from "./dom.js";

// `body` makes the request from the `fields` as they then stand. `done` is called once the command has been taken.
export function confirmCommand({ title, explanation, fields = [], verb, route, body, done }) {
  const outcome = h("p", { role: "alert" });
  const submit = h("button", { class: "primary" }, verb);
  const cancel = button("Cancel", () => dialog.close());

  async function give() {
    submit.disabled = true;
    outcome.className = "soft";
    fill(outcome, "Working…");
    try {
      const reply = await post(`v1/admin/${route}`, body());
      done();
      if (reply.applied) return dialog.close();
      outcome.className = "warn";
      fill(outcome, `The command is recorded, but not yet applied: ${reply.pending}.`);
      fill(cancel, "Close");
    } catch (error) {
      outcome.className = "bad";
      // With no answer, or a failing store, the command may have reached the log all the same.
      const wasRefused = error.status < 500;
      fill(outcome, wasRefused ? `It was refused: ${error.message}.` : `It is not confirmed: ${error.message}.`);
      submit.disabled = false;
    }
  }

  const attributes = { "aria-labelledby": "command", onclose: () => dialog.remove() };
  const heading = h("h2", { id: "command" }, title);
  const dialog = h(
    "dialog",
    attributes,
    heading,
    h("p", null, explanation),
    form(give, fields, submit, cancel),
    outcome,
  );
  document.body.append(dialog);
  dialog.showModal();
}
