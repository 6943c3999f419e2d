/** @file The grid of cards: selection, focus, and labeling of the selection. Each card has its data in `card.item`. */

import { requestApi } from "./api.js";
import { createCaption, createChips, createThumbnail, hasSuggestion } from "./cards.js";
import { createElement, getElement, showStatus } from "./dom.js";
import { saveLabels, saveSuggestions } from "./labels.js";
import { openViewer, searchSimilar } from "./viewer.js";

// The server's limit on the time ranges in one request.
const MAX_BATCH_SIZE = 10000;

const labelInput = getElement("#label-input");

// The card that was last toggled, which is where a Shift selection starts.
let anchorCard;
let latestLookupRequest;

const getCards = () => [...document.querySelectorAll(".card")];
const isSelected = (card) => card.classList.contains("selected");
const hasConfirmedRanges = (item) => item.ranges.length > 0;

/** Returns the selected cards, in grid order. */
export const getSelectedCards = () => getCards().filter(isSelected);

/** Returns whether every card has a confirmed label. */
export const isGridFullyConfirmed = () => getCards().every(({ item }) => item.confirmed);

function setSelected(card, selected) {
  card.classList.toggle("selected", selected);
  card.querySelector("input").checked = selected;
}

/** Shows or hides the selection toolbar, and enables the actions that apply to the selection. */
export function updateSelectionToolbar() {
  const items = getSelectedCards().map(({ item }) => item);
  getElement("#selection-toolbar").hidden = !items.length;
  getElement("#selection-count").textContent = `${items.length} selected`;
  getElement("#accept-suggestions").disabled = !items.some(hasSuggestion);
  getElement("#clear-labels").disabled = !items.some(hasConfirmedRanges);
  if (!items.length) labelInput.value = "";
}

/** Selects or deselects every card. */
export function setAllSelected(selected) {
  for (const card of getCards()) setSelected(card, selected);
  updateSelectionToolbar();
}

/** Deselects every card, and returns the focus to the one that was last toggled. */
export function clearSelection() {
  setAllSelected(false);
  anchorCard?.focus();
}

/** Toggles a card or, with `extendsRange`, selects all cards between it and the one that was last toggled. */
export function toggleSelection(card, { extendsRange = false } = {}) {
  const cards = getCards();
  const [firstIndex, lastIndex] = [cards.indexOf(anchorCard), cards.indexOf(card)].sort((a, b) => a - b);
  if (extendsRange && firstIndex >= 0) {
    for (const cardInRange of cards.slice(firstIndex, lastIndex + 1)) setSelected(cardInRange, true);
  } else {
    setSelected(card, !isSelected(card));
  }
  anchorCard = card;
  updateSelectionToolbar();
}

/** Moves the focus from a card by a number of columns and rows. If `card` is null, focuses the first card. */
export function moveFocus(card, columnOffset, rowOffset) {
  const cards = getCards();
  const columnCount = getComputedStyle(getElement("#grid")).gridTemplateColumns.split(" ").length;
  const targetIndex = card ? cards.indexOf(card) + columnOffset + rowOffset * columnCount : 0;
  cards[targetIndex]?.focus();
}

/** Opens a card in the viewer, with the grid's good search matches on its timeline. */
export function playCard(card) {
  const matchCards = getCards().filter(
    ({ item, classList }) => item.score !== null && !classList.contains("weak-match"),
  );
  const matches = matchCards.map(({ item }) => item);
  openViewer([card.item], matches);
}

/**
 * Creates a card that can be played, selected and labeled.
 * @param {import("./api.js").Item} item
 * @param {?number} [minGoodScore] The card is dimmed if its score is lower.
 * @returns {HTMLElement}
 */
export function createCard(item, minGoodScore = null) {
  const checkbox = createElement("input", { type: "checkbox", tabIndex: -1, ariaLabel: "Select" });
  const similarButton = createElement("button", { className: "search-similar", tabIndex: -1 }, "More like this");
  const thumbnail = createThumbnail(item);
  thumbnail.append(checkbox, similarButton, createChips(item));
  if (item.score !== null) {
    thumbnail.append(createElement("span", { className: "score", title: "Score" }, item.score.toFixed(2)));
  }
  const card = createElement("figure", { className: "card", tabIndex: 0, item }, thumbnail, createCaption(item));
  card.classList.toggle("weak-match", minGoodScore !== null && item.score < minGoodScore);
  card.onclick = (event) => {
    card.focus({ preventScroll: true });
    const hasModifier = event.shiftKey || event.ctrlKey || event.metaKey;
    const isSelecting = event.target === checkbox || hasModifier || getSelectedCards().length > 0;
    if (event.target === similarButton) searchSimilar(item);
    else if (isSelecting) toggleSelection(card, { extendsRange: event.shiftKey });
    else playCard(card);
  };
  return card;
}

/** Updates the cards with the server's current labels, preserving the selection and the scroll position. */
export async function refreshCardLabels() {
  const cards = getCards().slice(0, MAX_BATCH_SIZE);
  const timeRanges = cards.map(({ item }) => ({ video: item.video, start: item.start, end: item.end }));
  const request = requestApi("labels/lookup", timeRanges);
  latestLookupRequest = request;
  const items = await request;
  if (request !== latestLookupRequest) return;
  cards.forEach((card, index) => {
    card.item = { ...items[index], score: card.item.score };
    card.querySelector(".chips").replaceWith(createChips(card.item));
  });
  updateSelectionToolbar();
}

/**
 * Saves a change to the selected cards, or else to the focused one. If it fails, the selection is restored.
 * @param {function} saveItems Sends the change for an array of items.
 * @param {function} [isApplicable] Returns whether the change applies to an item.
 */
async function saveSelection(saveItems, isApplicable = () => true) {
  const selectedCards = getSelectedCards();
  const focusedCard = document.activeElement.closest(".card");
  const candidates = !selectedCards.length && focusedCard ? [focusedCard] : selectedCards;
  const targetCards = candidates.filter(({ item }) => isApplicable(item));
  if (!targetCards.length) return showStatus("Select videos to which this action applies.");

  const typedLabel = labelInput.value;
  const lastCard = targetCards.at(-1);
  const nextCard = lastCard.nextElementSibling ?? lastCard;
  nextCard.focus({ preventScroll: selectedCards.length > 1 });
  setAllSelected(false); // Before the response arrives, because the user may already be typing the next label.
  try {
    await saveItems(targetCards.map(({ item }) => item));
  } catch (error) {
    if (!getSelectedCards().length) {
      for (const card of selectedCards) setSelected(card, true);
      labelInput.value = typedLabel;
      updateSelectionToolbar();
    }
    throw error;
  }
}

/** Sets the label of the selection. */
export const applyLabel = (label) => saveSelection((items) => saveLabels(items, label));

/** Confirms the suggested labels in the selection. */
export const acceptSuggestions = () => saveSelection(saveSuggestions, hasSuggestion);

/** Removes the confirmed labels in the selection. */
export const clearLabels = () => saveSelection((items) => saveLabels(items, null), hasConfirmedRanges);

getElement("#accept-suggestions").onclick = acceptSuggestions;
getElement("#clear-labels").onclick = clearLabels;
getElement("#deselect").onclick = clearSelection;
getElement("#selection-toolbar").onsubmit = async (event) => {
  event.preventDefault();
  const label = labelInput.value.trim();
  if (label) await applyLabel(label);
  else labelInput.focus();
};
