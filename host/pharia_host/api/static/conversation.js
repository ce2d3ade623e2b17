// The input of an agent, as a conversation. It is a control like those of the form, and it can `follow` a run.
import { button, element } from "./dom.js";
import { buildForm } from "./form.js";
import { isObject, member, pretty } from "./json.js";
import { answerOf } from "./results.js";
import { optionsOf, variants } from "./schema.js";

const isTurn = (turn) =>
  typeof turn?.role === "string" && typeof turn.content === "string" && Object.keys(turn).length === 2;
const isCall = (call) => typeof call?.id === "string" && typeof call.name === "string";

/** An agent is sent all `messages`, or else one `message`, and then remembers the `conversation` itself. */
function styleOf(schema, value) {
  const only = (given) => variants(given, schema)[0];
  const fields = only(schema).properties ?? {};
  const approves = only(fields.approvals).kind === "map";
  const turn = only(only(fields.messages).items);
  if (turn.properties?.role && turn.properties.content && (turn.required?.length ?? 0) <= 2) {
    const roles = optionsOf(only(turn.properties.role)) ?? [];
    const agent = roles.includes("agent") ? "agent" : "assistant";
    const fits = Array.isArray(value.messages) && value.messages.every(isTurn);
    return fits ? { field: "messages", agent, approves } : undefined;
  }
  const isRemembered = approves || only(fields.conversation).kind === "text";
  const fits = only(fields.message).kind === "text" && typeof (value.message ?? "") === "string";
  return isRemembered && fits ? { field: "message", agent: "agent", approves } : undefined;
}

/** What a run has said so far, and the calls that it waits on. */
function replyOf(run) {
  const { output, texts, payload } = answerOf(run);
  const pending = member(output ?? payload, "pending");
  const strings = Object.values(isObject(output) ? output : {}).filter((value) => typeof value === "string");
  const text = typeof output?.text === "string" ? output.text : strings.length === 1 ? strings[0] : pretty(output);
  return { texts: texts ?? [text].filter(Boolean), pending: Array.isArray(pending) ? pending.filter(isCall) : [] };
}

const bubble = ({ role, content }) =>
  element(
    "li",
    { className: role === "user" ? "turn mine" : "turn" },
    element("small", {}, role),
    element("div", {}, content),
  );

/** Undefined if the skill is no agent, or if a conversation cannot show all of `value`. */
export function buildConversation(schema, value, memory) {
  const style = schema && isObject(value) && styleOf(schema, value);
  if (!style) return undefined;
  const isResent = style.field === "messages";
  const own = [style.field, ...(style.approves ? ["approvals"] : [])];
  let others = buildForm(schema, value, own);
  // Each conversation has its `turns`, its `pending` calls, and the decisions that were `sent` with no reply yet.
  const nameOf = () => (isResent ? "" : JSON.stringify(others.read(() => {}).conversation ?? ""));
  let name, turns, pending, sent, decisions, sending;
  const open = () => {
    name = nameOf();
    ({ turns = [], pending = [], sent = {} } = member(memory.conversations, name) ?? {});
    decisions = new Map(Object.entries(sent));
  };
  open();
  if (isResent) turns = [...value.messages];
  decisions = new Map([...Object.entries((style.approves && value.approvals) || {}), ...decisions]);
  if ([...decisions.keys()].some((id) => !pending.some((call) => call.id === id))) return undefined;

  const composer = element("textarea", { id: "composer", rows: 2, ariaLabel: "Message" });
  composer.placeholder = "Enter sends, Shift+Enter adds a line";
  composer.value = !isResent ? (value.message ?? "") : turns.at(-1)?.role === "user" ? turns.pop().content : "";
  composer.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.ctrlKey || event.metaKey || event.isComposing) return;
    event.preventDefault();
    composer.form.requestSubmit();
  };
  const log = element("ol", { id: "turns", ariaLabel: "Conversation" });
  const restart = button("New conversation", () => {
    const rest = others.read(() => {});
    if (!isResent && typeof rest.conversation === "string") {
      const renamed = buildForm(schema, { ...rest, conversation: `playground-${Date.now().toString(36)}` }, own);
      others.node.replaceWith(renamed.node);
      others = renamed;
    }
    [name, turns, pending, sent, decisions] = [nameOf(), [], [], {}, new Map()];
    draw();
    composer.focus();
  });

  function question(call) {
    const answer = (label, yes) => {
      const decide = () => {
        decisions.set(call.id, yes);
        draw();
        if (decisions.size === pending.length) composer.form.requestSubmit();
      };
      return button(label, decide, { ariaPressed: String(decisions.get(call.id) === yes) });
    };
    const asked = element("pre", {}, `${call.name}(${JSON.stringify(call.arguments ?? {})})`);
    // A decision that was sent may have been acted on, even if its run was stopped.
    const isSent = Object.hasOwn(sent, call.id);
    const state = isSent ? `${sent[call.id] ? "approved" : "declined"}, with no reply yet` : "waits for your approval";
    const answers = isSent ? answer("Get the reply", sent[call.id]) : [answer("Approve", true), answer("Decline", false)];
    const actions = element("div", { className: "actions" }, answers);
    return element("li", { className: "turn approval" }, element("small", {}, state), asked, actions);
  }

  function draw(unsettled = []) {
    const isEmpty = !turns.length && !pending.length;
    const kept = isEmpty ? undefined : { pending, sent, turns: isResent ? undefined : turns };
    memory.conversations = { ...memory.conversations, [name]: kept };
    const questions = sending || !style.approves ? [] : pending.map(question);
    log.replaceChildren(...[...turns, ...unsettled].map(bubble), ...questions);
    log.scrollTop = log.scrollHeight;
    restart.hidden = isEmpty;
    restart.disabled = Boolean(sending);
  }

  function read(refuse) {
    if (sending) return sending;
    const content = composer.value;
    if (!content && !decisions.size) refuse(composer, "Type a message first.");
    const added = content ? [{ role: "user", content }] : [];
    const approvals = style.approves ? { approvals: Object.fromEntries(decisions) } : {};
    return { ...others.read(refuse), [style.field]: isResent ? [...turns, ...added] : content, ...approvals };
  }

  /** Gives the function to call whenever `run` has changed. A turn stays only if its run is done. */
  function follow(run) {
    sending = read(() => {});
    sent = Object.fromEntries(decisions);
    const content = composer.value;
    const decided = pending.filter(({ id }) => decisions.has(id));
    const verdict = ({ id, name }) => `${decisions.get(id) ? "Approved" : "Declined"}: ${name}`;
    const said = [...(isResent ? [] : decided.map(verdict)), content].filter(Boolean);
    composer.value = "";
    return () => {
      const reply = replyOf(run);
      const replies = reply.texts.map((text) => ({ role: style.agent, content: text }));
      const added = [...said.map((text) => ({ role: "user", content: text })), ...replies];
      if (!run.outcome) return draw(added);
      if (run.outcome === "Done") [turns, pending, sent] = [[...turns, ...added], reply.pending, {}];
      else composer.value = content + composer.value;
      [sending, decisions] = [undefined, new Map(Object.entries(sent))];
      draw();
      followName();
    };
  }

  function followName() {
    if (sending || nameOf() === name) return;
    open();
    draw();
  }

  draw();
  const node = element("div", { className: "conversation", oninput: followName }, others.node, log, composer, restart);
  return { node, read, follow };
}
