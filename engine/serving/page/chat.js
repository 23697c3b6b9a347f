// The conversation, and the forms below it.

import { KeyError, readFigures, streamChat, useKey } from "./api.js";
import { byId, element } from "./dom.js";
import { showActivity, showFigures } from "./figures.js";
import { Markdown } from "./markdown.js";

const POLL_MS = 1000;
const NEAR_THE_END_PX = 40;
const input = byId("message");
let messages = [];
let answering = null; // the AbortController of the answer under way

/** An assistant's turn on the page. It is drawn once a frame, however fast the tokens come. */
class Turn {
  message = { role: "assistant", content: "", reasoning_content: "" };
  #undrawn = { content: "", reasoning_content: "" };
  #frame = 0;
  #summary = element("summary", {}, ["Thinking…"]);
  #views = {
    content: new Markdown(element("div", { className: "answer" })),
    reasoning_content: new Markdown(element("div", { className: "reasoning" })),
  };
  #fold = element("details", { hidden: true }, [this.#summary, this.#views.reasoning_content.root]);
  #ending = element("div", { className: "ending" }, ["Waiting for the model…"]);
  node = element("article", { ariaBusy: "true" }, [this.#fold, this.#views.content.root, this.#ending]);

  get isEmpty() {
    return !this.message.content && !this.message.reasoning_content;
  }

  add(delta) {
    for (const part in this.#views) {
      this.message[part] += delta[part] ?? "";
      this.#undrawn[part] += delta[part] ?? "";
    }
    this.#frame ||= requestAnimationFrame(() => keepingTheEndInView(() => this.#draw()));
  }

  end(remark) {
    cancelAnimationFrame(this.#frame);
    this.#draw();
    for (const view of Object.values(this.#views)) view.end();
    this.#summary.textContent = "Reasoning";
    this.#ending.replaceChildren(element("span", {}, [remark]));
    // Browsers offer the clipboard only on loopback and over HTTPS.
    if (navigator.clipboard && this.message.content) this.#ending.append(copyButton(this.message.content));
    this.node.ariaBusy = "false";
  }

  #draw() {
    this.#frame = 0;
    for (const part in this.#views) {
      this.#views[part].add(this.#undrawn[part]);
      this.#undrawn[part] = "";
    }
    this.#fold.hidden = !this.message.reasoning_content;
    if (this.message.content) this.#summary.textContent = "Reasoning";
    if (!this.isEmpty) this.#ending.replaceChildren();
  }
}

function copyButton(text) {
  const button = element("button", { type: "button" }, ["Copy"]);
  button.onclick = async () => {
    button.textContent = await navigator.clipboard.writeText(text).then(() => "Copied", () => "Not allowed");
  };
  button.onblur = () => (button.textContent = "Copy");
  return button;
}

/** Unless the reader has scrolled away from it. */
function keepingTheEndInView(change) {
  const scroller = byId("scroller");
  const follows = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_THE_END_PX;
  change();
  if (follows) scroller.scrollTop = scroller.scrollHeight;
}

async function ask(text) {
  const chat = messages; // "New chat" replaces `messages`
  const question = { role: "user", content: text };
  const [bubble, turn] = [element("article", { className: "user" }, [text]), new Turn()];
  byId("turns").append(bubble, turn.node);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  byId("error").hidden = true;
  setAnswering(new AbortController());
  const remark = await follow(turn, [...chat, question], answering.signal);
  keepingTheEndInView(() => turn.end(remark));
  setAnswering(null);
  if (!turn.isEmpty) {
    chat.push(question, turn.message);
  } else if (chat === messages) {
    // Nothing came, so the question goes back to where it can be changed and sent again.
    bubble.remove();
    turn.node.remove();
    input.value = [text, input.value].filter(Boolean).join("\n");
  }
}

/** Streams the answer into `turn`, and says how it ended. */
async function follow(turn, chat, signal) {
  let [tokens, isCut] = [0, false];
  try {
    for await (const { choices, usage } of streamChat(chat, signal)) {
      turn.add(choices[0]?.delta ?? {});
      isCut ||= choices[0]?.finish_reason === "length";
      tokens = usage?.completion_tokens ?? tokens;
    }
    if (turn.isEmpty) throw new Error("The model ended its turn without a word.");
  } catch (error) {
    if (signal.aborted) return "Stopped";
    keepingTheEndInView(() => showError(error));
    return "Failed";
  }
  return `${tokens} tokens${isCut ? ", cut off at the limit of length" : ""}`;
}

function setAnswering(controller) {
  const hadFocus = byId("ask").contains(document.activeElement);
  answering = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  if (hadFocus) input.focus();
}

function showError(error) {
  if (error instanceof KeyError) {
    byId("key-reason").textContent = error.message;
    byId("unlock").hidden = false;
    byId("key").focus();
  } else {
    byId("error").textContent = error.message;
    byId("error").hidden = false;
  }
}

async function watchFigures() {
  for (;;) {
    if (!document.hidden && byId("unlock").hidden) {
      await readFigures().then(showFigures, (error) => {
        if (error instanceof KeyError) showError(error);
        else showActivity(error.message);
      });
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  const text = input.value;
  if (answering || !text.trim()) return;
  input.value = "";
  ask(text);
};

byId("unlock").onsubmit = async (event) => {
  event.preventDefault();
  try {
    useKey(byId("key").value.trim());
    showFigures(await readFigures());
  } catch (error) {
    return showError(error);
  }
  byId("key").value = "";
  byId("unlock").hidden = byId("error").hidden = true;
  input.focus();
};

input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
};

document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) answering?.abort();
};

byId("stop").onclick = () => answering?.abort();

byId("new").onclick = () => {
  answering?.abort();
  messages = [];
  byId("turns").replaceChildren();
  byId("error").hidden = true;
  input.focus();
};

watchFigures();
