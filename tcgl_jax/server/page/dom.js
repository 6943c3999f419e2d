/** @file DOM utilities. To prevent HTML injection, the page inserts server data only as text, never as markup. */

const STATUS_TIMEOUT_MS = 2500;
const ERROR_TIMEOUT_MS = 8000;

let statusTimer;

/** Returns the first element that matches a CSS selector, or null. */
export const getElement = (selector) => document.querySelector(selector);

/**
 * Creates an element.
 * @param {string} tagName
 * @param {object} [properties] The DOM properties to assign.
 * @param {...*} children The nodes and strings to append. Falsy values are skipped.
 * @returns {HTMLElement}
 */
export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children.filter(Boolean));
  return element;
}

/** Shows a temporary status message. An error is red, and stays longer. */
export function showStatus(message, { isError = false } = {}) {
  const status = getElement("#status");
  Object.assign(status, { textContent: message, className: isError ? "error" : "", hidden: false });
  // A modal dialog covers everything outside it.
  const container = getElement("dialog[open]") ?? document.body;
  container.append(status);
  clearTimeout(statusTimer);
  statusTimer = setTimeout(() => (status.hidden = true), isError ? ERROR_TIMEOUT_MS : STATUS_TIMEOUT_MS);
}

/** Returns a promise that resolves after a delay. */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
