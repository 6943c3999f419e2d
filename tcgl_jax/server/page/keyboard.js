/** @file Keyboard shortcuts on the grid. A letter is always text input, so typing a label never runs a shortcut. */

import { getElement } from "./dom.js";
import {
  acceptSuggestions,
  applyLabel,
  clearLabels,
  clearSelection,
  getSelectedCards,
  moveFocus,
  playCard,
  setAllSelected,
  toggleSelection,
} from "./grid.js";
import { indexSummary, redoChange, undoChange } from "./labels.js";
import { searchSimilar } from "./viewer.js";

// "Dead" and "Process" begin a character that an accent key or an input method completes.
const isTextKey = (key) => /^(\S|Dead|Process)$/u.test(key);

/** Returns the action that applies the class numbered `digit` in the sidebar, or undefined if there is none. */
function getClassAction(digit) {
  const label = /^[1-9]$/.test(digit) ? indexSummary?.classes[digit - 1]?.name : undefined;
  return label === undefined ? undefined : () => applyLabel(label);
}

/** Returns the action for a key pressed with Ctrl or Command, or undefined. */
function getControlKeyAction({ key, shiftKey }) {
  const actions = {
    a: () => setAllSelected(true),
    z: shiftKey ? redoChange : undoChange,
    y: redoChange,
    enter: acceptSuggestions,
  };
  return actions[key.toLowerCase()];
}

/** Returns the action for a key that types no visible character, or undefined. */
function getSpecialKeyAction({ key, shiftKey }, focusedCard) {
  const actions = {
    ArrowLeft: () => moveFocus(focusedCard, -1, 0),
    ArrowRight: () => moveFocus(focusedCard, 1, 0),
    ArrowUp: () => moveFocus(focusedCard, 0, -1),
    ArrowDown: () => moveFocus(focusedCard, 0, 1),
    Delete: clearLabels,
    Backspace: clearLabels,
  };
  if (focusedCard) {
    actions[" "] = () => toggleSelection(focusedCard, { extendsRange: shiftKey });
    actions.Enter = () => (shiftKey ? searchSimilar(focusedCard.item) : playCard(focusedCard));
  }
  return actions[key];
}

/** Returns the function that a keydown event triggers, or undefined if it is not a shortcut. */
function getShortcutAction(event, focusedCard) {
  if (event.getModifierState("AltGraph")) return undefined;
  if (event.ctrlKey || event.metaKey) return getControlKeyAction(event);
  if (event.altKey) return getClassAction(event.code.replace("Digit", ""));
  if (!isTextKey(event.key)) return getSpecialKeyAction(event, focusedCard);
  if (getSelectedCards().length) return undefined; // With a selection, digits and slashes are text too.
  return event.key === "/" ? () => getElement("#search-text").select() : getClassAction(event.key);
}

document.addEventListener("keydown", (event) => {
  if (getElement("dialog[open]")) return;
  if (event.key === "Escape") return clearSelection();
  if (event.target.matches("input:not([type=checkbox])")) return;
  const focusedCard = event.target.closest(".card");
  const action = getShortcutAction(event, focusedCard);
  const hasModifier = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
  if (action) {
    event.preventDefault();
    action();
  } else if (isTextKey(event.key) && !hasModifier) {
    if (!getSelectedCards().length && focusedCard) toggleSelection(focusedCard);
    getElement("#label-input").focus(); // The key's default action then types the character there.
  }
});
