// The box in which the user writes a message, and attaches images from a file, the clipboard or a drop.

import { byId, element, showText } from "./dom.js";

const MAX_IMAGE_BYTES = 40e6; // In base64, a larger image would not fit the server's limit on a body.

const input = byId("input");
let images = []; // Data URLs.
let takesImages = false;
let attaching = Promise.resolve(); // It resolves when every file so far has been read.

export function setTakesImages(value) {
  takesImages = value;
  byId("attach").hidden = !value;
}

export function setDraft(text, draftImages) {
  input.value = text;
  images = [...draftImages];
  showText(byId("composer-error"), "");
  showAttachments();
  fitInput();
}

/** Puts a message back into the box, before whatever the user has written since. */
export function restoreDraft(text, draftImages) {
  setDraft([text, input.value].filter(Boolean).join("\n\n"), [...draftImages, ...images]);
  input.focus();
}

export function setRunning(isRunning) {
  const buttons = [byId("send"), byId("stop")];
  const hadFocus = buttons.includes(document.activeElement);
  byId("send").hidden = isRunning;
  byId("stop").hidden = !isRunning;
  if (hadFocus) buttons.find((button) => !button.hidden).focus();
}

function fitInput() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

function showAttachments() {
  const items = images.map((src, index) => {
    const remove = element("button", { type: "button", ariaLabel: `Remove image ${index + 1}` }, "×");
    remove.onclick = () => {
      images.splice(index, 1);
      showAttachments();
      input.focus();
    };
    return element("li", {}, element("img", { src, alt: `Image ${index + 1}` }), remove);
  });
  byId("attachments").replaceChildren(...items);
}

function readImage(file) {
  if (!takesImages) throw new Error("this model takes no images");
  if (!file.type.startsWith("image/")) throw new Error("it is not an image");
  if (file.size > MAX_IMAGE_BYTES) throw new Error(`it is larger than ${MAX_IMAGE_BYTES / 1e6} MB`);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

function attach(files) {
  showText(byId("composer-error"), "");
  for (const file of files) {
    attaching = attaching
      .then(() => readImage(file))
      .then((url) => images.push(url))
      .then(showAttachments)
      .catch((error) => showText(byId("composer-error"), `Cannot attach ${file.name}: ${error.message}.`));
  }
}

/** `send` gets the message's text and images. */
export function startComposer(send) {
  const form = byId("composer");
  form.onsubmit = async (event) => {
    event.preventDefault();
    await attaching;
    const isRunning = byId("send").hidden;
    if (isRunning || !(input.value.trim() || images.length)) return;
    send(input.value.trim() ? input.value : "", images);
    setDraft("", []);
  };

  input.oninput = fitInput;
  input.onkeydown = (event) => {
    // A phone's keyboard has no Shift+Enter, and an input method uses Enter to choose a word.
    const isSending = !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches;
    if (event.key === "Enter" && isSending) {
      event.preventDefault();
      form.requestSubmit();
    }
  };

  const picker = byId("file");
  byId("attach").onclick = () => picker.click();
  picker.onchange = () => {
    attach(picker.files);
    picker.value = "";
  };
  input.onpaste = (event) => {
    // Office programs put a picture of the copied text beside the text itself.
    if (event.clipboardData.files.length && !event.clipboardData.types.includes("text/rtf")) {
      event.preventDefault();
      attach(event.clipboardData.files);
    }
  };
  document.ondragover = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    form.classList.add("dropping");
  };
  document.ondragleave = () => form.classList.remove("dropping");
  document.ondrop = (event) => {
    form.classList.remove("dropping");
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach(event.dataTransfer.files);
  };
}
