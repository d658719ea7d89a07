// Pictures that wait to be sent. They go as they are: the server reads more formats than a browser shows.

import { byId, element } from "./dom.js";

const MAX_MIB = 64;

function read(file) {
  return new Promise((resolve, reject) => {
    if (file.size > MAX_MIB * 2 ** 20) return reject(new Error(`${file.name} is larger than ${MAX_MIB} MiB.`));
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, url: reader.result });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read. Is it a folder?`));
    reader.readAsDataURL(file);
  });
}

export function preview({ name, url }) {
  const image = element("img", { class: "picture", src: url, alt: name, title: name });
  image.onerror = () => image.replaceWith(element("span", { class: "picture unseen", title: name }, name));
  return image;
}

export class Attachments {
  allowed = true;
  #pictures = [];
  #reading = Promise.resolve();
  #notify;

  /** `notify` gets the reason that a file was left out, or "" when files arrive. */
  constructor(notify) {
    this.#notify = notify;
    byId("attach").onclick = () => byId("files").click();
    byId("files").onchange = ({ target }) => {
      this.#add([...target.files]);
      target.value = "";
    };
    document.addEventListener("paste", (event) => this.#paste(event));
    this.#watchDrags();
  }

  /** The pictures, once every file has been read. */
  async all() {
    await this.#reading;
    return this.#pictures;
  }

  set(pictures) {
    this.#pictures = pictures;
    byId("attachments").replaceChildren(...pictures.map((picture) => this.#chip(picture)));
  }

  #chip(picture) {
    const remove = element("button", { type: "button", "aria-label": `Remove ${picture.name}` }, "×");
    remove.onclick = () => {
      this.set(this.#pictures.filter((other) => other !== picture));
      byId("question").focus();
    };
    return element("li", {}, preview(picture), remove);
  }

  #add(files) {
    if (!this.allowed) return this.#notify("This model takes no pictures.");
    this.#notify("");
    this.#reading = this.#reading.then(async () => {
      const results = await Promise.allSettled(files.map(read));
      this.set([...this.#pictures, ...results.flatMap(({ value }) => value ?? [])]);
      this.#notify(results.flatMap(({ reason }) => reason?.message ?? []).join(" "));
    });
    byId("question").focus();
  }

  #paste(event) {
    const { files, types } = event.clipboardData;
    // Office programs put a picture of the text beside the text.
    if (!files.length || (types.includes("text/plain") && types.includes("text/rtf"))) return;
    event.preventDefault();
    this.#add([...files]);
  }

  #watchDrags() {
    let depth = 0; // each element that the pointer crosses has its own enter and leave
    const on = (name, handle) =>
      document.addEventListener(name, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        handle(event);
        byId("drop-hint").hidden = depth <= 0;
      });
    on("dragenter", () => depth++);
    on("dragleave", () => (depth = Math.max(depth - 1, 0)));
    on("dragover", () => {});
    on("drop", (event) => {
      depth = 0;
      this.#add([...event.dataTransfer.files]);
    });
  }
}
