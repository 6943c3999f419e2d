/** @file The entry point and the router. The URL's fragment selects the view, so that the browser's Back works. */

import { toQueryString } from "./api.js";
import { getElement, showStatus } from "./dom.js";
import { getSelectedCards, isGridFullyConfirmed, refreshCardLabels, updateSelectionToolbar } from "./grid.js";
import "./keyboard.js";
import { LABELS_CHANGE_EVENT, indexSummary, refreshIndexSummary, watchLabels } from "./labels.js";
import { VIEW_LOADERS, setQueryFile } from "./views.js";

const DEFAULT_VIEW = "kinds";
// The navigation tab of each view. The other views belong to the tab of the default view.
const TAB_BY_VIEW = { next: "next", class: "next", duplicates: "duplicates" };
const NO_VIDEOS_NOTE =
  "All indexed videos are missing. Restore them, and run tcgl index again. Their labels are preserved.";

const searchInput = getElement("#search-text");
const grid = getElement("#grid");

// Incremented by each navigation, so that the responses to earlier ones are discarded.
let navigationId = 0;
let pendingView = null;
let loadNextPage = null;

const getViewParameters = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function highlightTab(viewName) {
  const activeTab = TAB_BY_VIEW[viewName] ?? DEFAULT_VIEW;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.dataset.view === activeTab ? "page" : null;
  }
}

/** Replaces the heading and the grid with a loaded view. */
function renderView(viewName, { title, note = "", actions = [], cards }) {
  getElement("h1").textContent = title;
  getElement("#note").textContent = indexSummary.videos ? note : NO_VIDEOS_NOTE;
  // An empty class view still needs its link between suggested and confirmed items.
  const showsActions = cards.length > 0 || viewName === "class";
  getElement("#actions").replaceChildren(...(showsActions ? actions : []));
  grid.dataset.view = viewName;
  grid.replaceChildren(...cards);
  scrollTo(0, 0);
  updateSelectionToolbar();
  if (viewName === "next") cards[0]?.focus({ preventScroll: true });
}

/** Loads and renders the view that the URL selects. */
async function showCurrentView() {
  const currentId = ++navigationId;
  const isCurrent = () => currentId === navigationId;
  const parameters = getViewParameters();
  const viewName = Object.hasOwn(VIEW_LOADERS, parameters.view) ? parameters.view : DEFAULT_VIEW;
  highlightTab(viewName);
  if (document.activeElement !== searchInput) searchInput.value = parameters.text ?? "";
  getElement("main").ariaBusy = "true";
  loadNextPage = null;
  pendingView = VIEW_LOADERS[viewName](parameters, { isCurrent, reload: showCurrentView }).catch((error) => ({
    title: "",
    note: error.message,
    cards: [],
  }));
  const view = await pendingView;
  if (!isCurrent()) return;
  getElement("main").ariaBusy = null;
  renderView(viewName, view);
  setNextPageLoader(view.loadNextPage);
}

/** Implements infinite scrolling: appends a page of cards when the end of the grid approaches the viewport. */
async function appendNextPage([sentinelEntry]) {
  if (!sentinelEntry.isIntersecting || !loadNextPage) return;
  const currentId = navigationId;
  const loadPage = loadNextPage;
  loadNextPage = null;
  const page = await loadPage();
  if (currentId !== navigationId) return;
  grid.append(...page.cards);
  setNextPageLoader(page.loadNextPage);
}

const scrollObserver = new IntersectionObserver(appendNextPage, { rootMargin: "1200px" });

function setNextPageLoader(loader) {
  loadNextPage = loader;
  // Observing the sentinel again triggers the callback even if it is still in range.
  scrollObserver.disconnect();
  scrollObserver.observe(getElement("#scroll-sentinel"));
}

/** Navigates to a view, or reloads it if it is the current one. */
function navigateTo(parameters) {
  const fragment = toQueryString(parameters);
  if (location.hash.slice(1) === fragment) showCurrentView();
  else location.hash = fragment;
}

function searchByFile(file) {
  if (!file) return;
  setQueryFile(file);
  navigateTo({ view: "file" });
}

async function handleLabelsChange({ detail: { isLocalChange } }) {
  await refreshIndexSummary();
  const { view: viewName, label } = getViewParameters();
  if (viewName === "class") {
    if (!indexSummary.classes.some(({ name }) => name === label)) return navigateTo({ view: "next" });
    // Reloading resets the selection and the scroll position. If that would disturb the user, only chips are updated.
    const canReload = !getSelectedCards().length && (isLocalChange || scrollY === 0);
    if (canReload) return showCurrentView();
  }
  await pendingView; // A view that was requested before the change has outdated labels.
  await refreshCardLabels();
  if (viewName === "next" && isLocalChange && isGridFullyConfirmed()) await showCurrentView();
}

document.addEventListener(LABELS_CHANGE_EVENT, handleLabelsChange);
getElement("#search").onsubmit = (event) => {
  event.preventDefault();
  const text = searchInput.value.trim();
  navigateTo(text ? { view: "text", text } : {});
  searchInput.blur();
};
getElement("#choose-file").onclick = () => getElement("#file-input").click();
getElement("#file-input").onchange = ({ target }) => {
  searchByFile(target.files[0]);
  target.value = ""; // Choosing the same file again must fire another change event.
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  searchByFile(event.dataTransfer.files[0]);
};
document.onpaste = (event) => searchByFile(event.clipboardData.files[0]);
window.onhashchange = showCurrentView;
window.onunhandledrejection = (event) => {
  event.preventDefault();
  showStatus(event.reason.message, { isError: true });
};

await watchLabels();
await refreshIndexSummary();
if (!indexSummary.reads_text) {
  searchInput.disabled = true;
  searchInput.placeholder = "Drop an image or a video. This index does not support text search";
}
await showCurrentView();
