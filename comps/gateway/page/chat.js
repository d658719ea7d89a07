// The conversation and the box that questions are typed in.

import { Answer, newReply } from "./answer.js";
import { asCurl, streamChat } from "./api.js";
import { button, byId, copyBy, element, setText } from "./dom.js";
import { Attachments, preview } from "./files.js";
import { checkSchema, nameFiles, readOptions, requestBody, setOptions, showModels, showOptions } from "./options.js";
import { loadChat, saveChat } from "./storage.js";

const DEFAULT_QUESTION = "Describe this image.";

export class Chat {
  #turns = []; // each {text, files, options, reply, hasEnded}, as they are stored
  #running = null; // the AbortController of the answer under way
  #takesText = true;
  #question = byId("question");
  #attachments = new Attachments((text) => setText(byId("notice"), text));
  #restored = this.#restore();

  constructor() {
    const form = byId("composer");
    form.onsubmit = (event) => {
      event.preventDefault();
      this.#send();
    };
    form.addEventListener("invalid", () => showOptions(true), true); // a hidden field cannot say what is wrong
    this.#question.oninput = () => this.#setQuestion(this.#question.value);
    this.#question.onkeydown = (event) => {
      // 229 is the Enter that ends an input method's word, in Safari.
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
      event.preventDefault();
      form.requestSubmit();
    };
    document.addEventListener("keydown", ({ key, isComposing }) => {
      if (key === "Escape" && !isComposing && !document.querySelector("dialog[open]")) this.#running?.abort();
    });
    byId("stop").onclick = () => this.#running?.abort();
    byId("new-chat").onclick = () => this.#clear();
    byId("show-options").onclick = () => showOptions(byId("options").hidden);
    byId("schema").oninput = checkSchema;
    byId("options").onchange = byId("adapter").onchange = () => this.#save();
    byId("close-curl").onclick = () => byId("curl-dialog").close();
    window.addEventListener("beforeunload", () => this.#running && this.#save());
    window.addEventListener("resize", this.#question.oninput);
    followTheEnd(byId("scroller"), byId("transcript"));
  }

  fitTo(mesh) {
    showModels(mesh);
    this.#takesText = mesh.takes_text;
    this.#attachments.allowed = mesh.takes_images;
    byId("attach").hidden = !mesh.takes_images;
    setText(byId("welcome").querySelector("h2"), mesh.takes_images ? "Ask about a picture" : "Ask a question");
    byId("welcome").classList.toggle("text-only", !mesh.takes_images);
  }

  #setQuestion(text) {
    if (this.#question.value !== text) this.#question.value = text;
    this.#question.style.height = "auto";
    const { scrollHeight } = this.#question; // 0 while the map is shown in the chat's place
    if (text && scrollHeight) this.#question.style.height = `${scrollHeight + 1}px`;
  }

  #clear() {
    this.#running?.abort();
    this.#turns = [];
    this.#save();
    byId("transcript").replaceChildren();
    byId("welcome").hidden = false;
    setText(byId("notice"), "");
    this.#question.focus();
  }

  #setRunning(controller) {
    const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
    this.#running = controller;
    byId("send").hidden = Boolean(controller);
    byId("stop").hidden = !controller;
    if (hadFocus) (controller ? byId("stop") : this.#question).focus();
  }

  async #restore() {
    const saved = await loadChat();
    if (!saved) return;
    setOptions(saved.options);
    this.#turns = saved.turns;
    byId("welcome").hidden = saved.turns.length > 0;
    for (const turn of saved.turns) {
      if (!turn.hasEnded) Object.assign(turn, { hasEnded: true }).reply.ending = "Cut off by a reload";
    }
    const answers = saved.turns.map((turn) => new Answer(turn));
    byId("transcript").append(...saved.turns.flatMap((turn, index) => [questionNode(turn), answers[index].node]));
    answers.forEach((answer, index) => answer.end(this.#actions(saved.turns.slice(0, index + 1), answer)));
    this.#markLast(answers.at(-1));
  }

  #save() {
    saveChat({ turns: this.#turns, options: readOptions() }).catch(() => {
      if (this.#turns.length) setText(byId("notice"), "The browser will not store this chat, so a reload loses it.");
    });
  }

  /** Only the conversation's last answer can be made again. */
  #markLast(answer) {
    byId("transcript").querySelector(".last")?.classList.remove("last");
    answer?.node.classList.add("last");
  }

  #actions(turns, answer) {
    return [
      button("Regenerate", () => this.#regenerate(answer), { "data-action": "regenerate" }),
      button("Show as curl", () => showCurl(requestBody(turns)), { "data-action": "curl" }),
    ];
  }

  async #send() {
    await this.#restored;
    const attached = await this.#attachments.all();
    const text = this.#question.value.trim() || (attached.length ? DEFAULT_QUESTION : "");
    if (this.#running || !text) return;
    if (!this.#takesText) return setText(byId("notice"), "This mesh runs without a tokenizer, so it cannot chat.");
    const options = readOptions();
    const files = attached.map((file) => ({ ...file, detail: options.detail, pages: options.pages }));
    const turn = { text, files, options, reply: newReply() };
    const history = this.#turns; // a new chat replaces the list, and so never gets this answer
    const [asked, answer] = [questionNode(turn), new Answer(turn)];
    byId("welcome").hidden = true;
    byId("transcript").append(asked, answer.node);
    this.#setQuestion("");
    this.#attachments.set([]);
    history.push(turn);
    const { isKept } = await this.#ask(answer);
    if (isKept || history !== this.#turns) return;
    // The model will not see this turn. It goes back into the box, unless the next one is being written.
    history.pop();
    this.#save();
    asked.classList.add("dropped");
    if (!this.#question.value && !(await this.#attachments.all()).length) {
      this.#setQuestion(text);
      this.#attachments.set(attached);
    }
  }

  /** With the options as they are now. If no new answer comes of it, the old one stays. */
  async #regenerate(oldAnswer) {
    if (this.#running || !byId("composer").reportValidity()) return;
    const history = this.#turns;
    const old = history.pop();
    const turn = { text: old.text, files: old.files, options: readOptions(), reply: newReply() };
    const answer = new Answer(turn);
    oldAnswer.node.replaceWith(answer.node);
    this.#question.focus();
    history.push(turn);
    const { isKept, error } = await this.#ask(answer);
    if (isKept || history !== this.#turns) return;
    history.splice(-1, 1, old);
    this.#save();
    answer.node.replaceWith(oldAnswer.node);
    setText(byId("notice"), error ?? "");
  }

  /** Streams the reply of the last turn. */
  async #ask(answer) {
    const [turns, turn, controller] = [[...this.#turns], this.#turns.at(-1), new AbortController()];
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
    setText(byId("notice"), "");
    this.#setRunning(controller);
    this.#save();
    let error = null;
    try {
      for await (const chunk of streamChat(requestBody(turns), controller.signal)) answer.add(chunk);
    } catch (failure) {
      if (controller.signal.aborted) turn.reply.ending = "Stopped";
      else error = nameFiles(failure.message, turns);
    }
    const isKept = !error && Boolean(turn.reply.text || !controller.signal.aborted);
    this.#setRunning(null);
    answer.end(this.#actions(turns, answer), error);
    if (isKept) {
      turn.hasEnded = true;
      this.#markLast(answer);
      this.#save();
    }
    return { isKept, error };
  }
}

function questionNode({ text, files }) {
  return element(
    "article",
    { class: "question", "aria-label": "You" },
    files.length && element("div", { class: "pictures" }, ...files.map(preview)),
    element("p", { class: "text", dir: "auto" }, text),
  );
}

function showCurl(body) {
  const command = asCurl(body);
  const shown = command.replace(/(;base64,[\w+/]{24})[^"]+/g, "$1…");
  setText(byId("curl"), shown);
  byId("curl-note").hidden = shown === command;
  byId("copy-curl").onclick = ({ target }) => copyBy(target, command);
  byId("curl-dialog").showModal();
}

/** Keeps the newest text in view, unless the reader has scrolled up. */
function followTheEnd(scroller, content) {
  let [following, top] = [true, 0];
  scroller.onscroll = () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
    following = atEnd || (following && scroller.scrollTop >= top);
    top = scroller.scrollTop;
  };
  const observer = new ResizeObserver(() => following && (scroller.scrollTop = scroller.scrollHeight));
  observer.observe(content);
  observer.observe(scroller);
}
