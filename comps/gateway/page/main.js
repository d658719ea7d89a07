// Starts the chat, keeps the map fresh, and asks for the key when the gateway wants one.

import { describeMesh, hasKey, setKey } from "./api.js";
import { Chat } from "./chat.js";
import { byId, setText } from "./dom.js";
import { MeshMap } from "./map.js";

const POLL_MS = 500;

const chat = new Chat();
const map = new MeshMap();
const dialog = byId("key-dialog");
let locked = false; // the key was refused, so asking again is of no use until there is another

/** Returns false if the key was refused. */
async function refresh() {
  let mesh;
  try {
    mesh = await describeMesh();
  } catch (error) {
    if (error.status === 401) return false;
    map.showOutage(error.status === 503 ? "No scheduler" : "Offline", error.message);
    return true;
  }
  map.show(mesh);
  chat.fitTo(mesh);
  return true;
}

function askForKey() {
  setText(byId("key-error"), locked && hasKey() ? "The server refused that key." : "");
  if (!dialog.open) dialog.showModal();
  byId("key").select();
}

function lock() {
  locked = true;
  map.showLocked();
  byId("change-key").hidden = false;
  askForKey();
}

byId("change-key").hidden = !hasKey();
byId("change-key").onclick = askForKey;
byId("key-form").onsubmit = async (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  if (!(await refresh())) return lock();
  locked = false;
  byId("key").value = "";
  dialog.close();
  byId("question").focus();
};

byId("switch-view").onclick = ({ target }) => {
  setText(target, document.body.classList.toggle("on-mesh") ? "Chat" : "Mesh");
};

for (;;) {
  if (!document.hidden && !locked && !(await refresh())) lock();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
