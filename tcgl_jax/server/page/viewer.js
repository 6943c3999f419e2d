/** @file The dialog that plays one item and labels a time range in it, or plays a pair of duplicates side by side. */

import { requestApi, toQueryString } from "./api.js";
import { getElement } from "./dom.js";
import { formatTime } from "./format.js";
import { LABELS_CHANGE_EVENT, saveLabels } from "./labels.js";
import { Player } from "./player.js";

const MIN_RANGE_SECONDS = 0.1;

const dialog = getElement("#viewer");
const labelInput = getElement("#range-form input");

let players = [];
// The first item, with the start and end that the user has selected.
let selectedRange;

/** Navigates to the search results for a time range of an indexed video. */
export function searchSimilar({ video, start, end }) {
  location.hash = toQueryString({ view: "like", video, start, end });
}

function selectRange(start, end) {
  selectedRange = { ...selectedRange, start, end };
  players[0].showSelectedRange(selectedRange);
  getElement("#selected-range-text").textContent = `${formatTime(start)} to ${formatTime(end)}`;
}

/** Starts the range at the playback position. If that would make it empty, it extends to the end of the video. */
function setRangeStart() {
  const start = Math.min(players[0].currentTime, selectedRange.seconds - MIN_RANGE_SECONDS);
  selectRange(start, start < selectedRange.end ? selectedRange.end : selectedRange.seconds);
}

/** Ends the range at the playback position. If that would make it empty, it extends to the start of the video. */
function setRangeEnd() {
  const end = Math.max(players[0].currentTime, MIN_RANGE_SECONDS);
  selectRange(selectedRange.start < end ? selectedRange.start : 0, end);
}

async function refreshConfirmedRanges() {
  const requestedPlayers = players; // The dialog may be reopened before the response arrives.
  const wholeVideos = requestedPlayers.map(({ item }) => ({ video: item.video }));
  const items = await requestApi("labels/lookup", wholeVideos);
  requestedPlayers.forEach((player, index) => player.showConfirmedRanges(items[index].ranges));
}

/**
 * Opens the dialog, and starts playback.
 * @param {import("./api.js").Item[]} items One item, or a pair of duplicates.
 * @param {import("./api.js").Item[]} [matches] Search matches. Those in the same video appear on its timeline.
 */
export function openViewer(items, matches = []) {
  players = items.map((item) => {
    const videoMatches = matches.filter((match) => match.video === item.video);
    return new Player(item, videoMatches);
  });
  getElement("#players").replaceChildren(...players.map((player) => player.element));
  getElement("#range-form").hidden = items.length > 1;
  selectedRange = items[0];
  labelInput.value = selectedRange.label ?? "";
  selectRange(selectedRange.start < selectedRange.end ? selectedRange.start : 0, selectedRange.end);
  dialog.showModal();
  refreshConfirmedRanges();
}

document.addEventListener(LABELS_CHANGE_EVENT, () => {
  if (dialog.open) refreshConfirmedRanges();
});
dialog.onclose = () => players.forEach((player) => player.stop());
dialog.onclick = (event) => {
  if (event.target === dialog) dialog.close(); // A click on the backdrop has the dialog as its target.
};
getElement("#set-range-start").onclick = setRangeStart;
getElement("#set-range-end").onclick = setRangeEnd;
getElement("#select-whole-video").onclick = () => selectRange(0, selectedRange.seconds);
getElement("#search-similar").onclick = () => {
  dialog.close();
  searchSimilar(selectedRange);
};
getElement("#range-form").onsubmit = async (event) => {
  event.preventDefault();
  const label = labelInput.value.trim();
  if (!label) return;
  await saveLabels([selectedRange], label);
  dialog.close();
};
