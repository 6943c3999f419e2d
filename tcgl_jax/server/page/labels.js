/** @file The class list, and all requests that change labels. "Saved" appears only after the server confirms it. */

import { requestApi, toQueryString } from "./api.js";
import { createElement, getElement, showStatus } from "./dom.js";
import { formatCount } from "./format.js";

/** The event that the document receives after the labels change. Its detail is `{ isLocalChange }`. */
export const LABELS_CHANGE_EVENT = "labelschange";

const POLL_INTERVAL_MS = 1000;
// The keys 1 to 9 apply the first classes.
const CLASS_SHORTCUT_COUNT = 9;

/** The latest response of `/api/index`. It is undefined until `refreshIndexSummary` has run. */
export let indexSummary;

let latestSummaryRequest;
let labelHistory = null;
let requestQueue = Promise.resolve();

const ignoreError = () => {};

/** Runs `task` after all earlier tasks, so that an undo never precedes the change that it reverts. */
async function enqueueTask(task) {
  const result = requestQueue.then(task);
  requestQueue = result.catch(ignoreError);
  return await result; // This creates a new promise, whose rejection still counts as unhandled and is displayed.
}

/** Updates the Undo and Redo buttons, and dispatches `LABELS_CHANGE_EVENT` if the revision has changed. */
async function syncHistory({ isLocalChange }) {
  const previousHistory = labelHistory;
  labelHistory = await requestApi("history");
  if (labelHistory.revision === previousHistory?.revision) return;
  for (const command of ["undo", "redo"]) {
    getElement(`#${command}`).disabled = labelHistory[command] === null;
    getElement(`#${command} small`).textContent = labelHistory[command];
  }
  if (previousHistory) document.dispatchEvent(new CustomEvent(LABELS_CHANGE_EVENT, { detail: { isLocalChange } }));
}

/** Synchronizes the history if the tab is visible. Errors are ignored, because the next poll retries. */
function pollHistory() {
  return enqueueTask(async () => {
    if (!document.hidden) await syncHistory({ isLocalChange: false });
  }).catch(ignoreError);
}

function schedulePoll() {
  setTimeout(() => pollHistory().then(schedulePoll), POLL_INTERVAL_MS);
}

/** Loads the history, and starts polling for the changes that other tabs and programs make. */
export async function watchLabels() {
  await enqueueTask(() => syncHistory({ isLocalChange: false }));
  document.addEventListener("visibilitychange", pollHistory);
  schedulePoll();
}

/**
 * Queues a request that changes the labels, reports its result, and synchronizes the history.
 * @param {function(): Promise} sendRequest Sends the request.
 * @param {function(*): string} getMessage Returns the status message for the response.
 */
function submitChange(sendRequest, getMessage) {
  return enqueueTask(async () => {
    try {
      const response = await sendRequest();
      showStatus(getMessage(response));
    } finally {
      await syncHistory({ isLocalChange: true }).catch(ignoreError);
    }
  });
}

const postChange = (path, body, getMessage) => submitChange(() => requestApi(path, body), getMessage);
const toLabelAssignment = ({ video, start, end }, label) => ({ video, start, end, label });

/** Sets the label of each item, or clears it if `label` is null. */
export function saveLabels(items, label) {
  const assignments = items.map((item) => toLabelAssignment(item, label));
  const noun = label === null ? "cleared label" : "label";
  return postChange("labels", assignments, () => `Saved ${formatCount(assignments.length, noun)}.`);
}

/** Confirms the suggested label of each item. */
export function saveSuggestions(items) {
  const suggestions = items.map((item) => toLabelAssignment(item, item.label));
  return postChange("labels/accept", suggestions, ({ accepted, skipped }) => {
    const skippedMessage = skipped ? ` Skipped ${formatCount(skipped, "outdated suggestion")}.` : "";
    return `Saved ${formatCount(accepted, "label")}.${skippedMessage}`;
  });
}

/** Sends "undo" or "redo". The server rejects an old revision, so a tab never reverts an unseen change. */
function sendHistoryCommand(command) {
  return requestApi(`${command}?${toQueryString({ revision: labelHistory.revision })}`, {});
}

/** Reverts the latest change. */
export function undoChange() {
  return submitChange(
    () => sendHistoryCommand("undo"),
    ({ undone }) => (undone ? `Undid ${undone}.` : "There is nothing to undo."),
  );
}

/** Reapplies the change that was last undone. */
export function redoChange() {
  return submitChange(
    () => sendHistoryCommand("redo"),
    ({ redone }) => (redone ? `Redid ${redone}.` : "There is nothing to redo."),
  );
}

/** Opens the dialog that renames, merges or removes the class `name`. */
function openClassEditor(name) {
  const dialog = getElement("#class-editor");
  const nameInput = getElement("#class-editor input");
  nameInput.value = name;
  dialog.returnValue = "";
  dialog.onclose = () => {
    if (dialog.returnValue === "rename") {
      postChange("classes/rename", { name, new_name: nameInput.value }, () => "Saved.");
    } else if (dialog.returnValue === "remove") {
      postChange("classes/remove", { name }, () => "Removed. Undo restores it.");
    }
  };
  dialog.showModal();
  nameInput.select();
}

function createClassRow({ name, confirmed, suggested }, classIndex) {
  return createElement(
    "li",
    {},
    createElement("kbd", {}, classIndex < CLASS_SHORTCUT_COUNT ? String(classIndex + 1) : null),
    createElement("a", { href: `#${toQueryString({ view: "class", label: name })}`, title: name }, name),
    createElement("small", { title: "Confirmed + suggested" }, `${confirmed} + ${suggested}`),
    createElement("button", { ariaLabel: `Edit ${name}`, onclick: () => openClassEditor(name) }, "✎"),
  );
}

/** Reloads `indexSummary`, and renders the sidebar and the autocomplete list of class names. */
export async function refreshIndexSummary() {
  const request = requestApi("index");
  latestSummaryRequest = request;
  const summary = await request;
  if (request !== latestSummaryRequest) return;
  indexSummary = summary;
  const options = summary.classes.map(({ name }) => createElement("option", { value: name }));
  getElement("#classes").replaceChildren(...summary.classes.map(createClassRow));
  getElement("#class-names").replaceChildren(...options);
  getElement("#index-summary").textContent = `${formatCount(summary.videos, "video")} in ${summary.folder}`;
}

getElement("#undo").onclick = undoChange;
getElement("#redo").onclick = redoChange;
getElement("#new-class").onsubmit = async (event) => {
  event.preventDefault();
  const name = getElement("#new-class input").value.trim();
  if (!name) return;
  await postChange("classes", { name }, () => "Saved.");
  getElement("#new-class").reset();
};
