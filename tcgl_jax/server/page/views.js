/** @file One loader per view. Each requests its data, and builds the content that `app.js` renders. */

import { requestApi, toQueryString } from "./api.js";
import { createCaption, createThumbnail } from "./cards.js";
import { createElement, getElement, sleep } from "./dom.js";
import { formatCount, formatPercent } from "./format.js";
import { createCard, setAllSelected } from "./grid.js";
import { indexSummary } from "./labels.js";
import { openViewer } from "./viewer.js";

/**
 * The content of a view.
 * @typedef {object} View
 * @property {string} title
 * @property {string} [note] The text below the title.
 * @property {HTMLElement[]} [actions] The links and buttons next to the title.
 * @property {HTMLElement[]} cards The children of the grid.
 * @property {?function} [loadNextPage] Loads more cards, if there are any.
 */

const PAGE_SIZE = 60;
const DUPLICATES_POLL_INTERVAL_MS = 700;
const BYTES_PER_MEGABYTE = 2 ** 20;

let queryFile = null;

/** Sets the image or video that the "file" view searches for. */
export function setQueryFile(file) {
  queryFile = file;
}

const createViewLink = (text, parameters) => createElement("a", { href: `#${toQueryString(parameters)}` }, text);
const createSelectAllButton = () =>
  createElement("button", { onclick: () => setAllSelected(true) }, "Select all shown");

/** Loads one page from a paginated route. Returns `{ total, cards, loadNextPage }`. */
async function loadPage(path, parameters, offset = 0) {
  const { total, items } = await requestApi(`${path}?${toQueryString({ ...parameters, offset, limit: PAGE_SIZE })}`);
  const nextOffset = offset + PAGE_SIZE;
  const loadNextPage = nextOffset < total ? () => loadPage(path, parameters, nextOffset) : null;
  return { total, cards: items.map((item) => createCard(item)), loadNextPage };
}

/** Builds the view of search results. Weak matches are dimmed, unless all of them are weak. */
function createSearchView(title, { items, good_from: minGoodScore }) {
  const hasOnlyWeakMatches = minGoodScore !== null && !items.some((item) => item.score >= minGoodScore);
  return {
    title,
    note: hasOnlyWeakMatches ? "Nothing matches well. These are the nearest results." : "",
    actions: [createSelectAllButton()],
    cards: items.map((item) => createCard(item, hasOnlyWeakMatches ? null : minGoodScore)),
  };
}

function createClusterCard({ total, items }, clusterIndex) {
  const noun = indexSummary.segments > indexSummary.videos ? "clip" : "video";
  const label = items.find((item) => item.label !== null)?.label;
  return createElement(
    "a",
    { className: "cluster", href: `#${toQueryString({ view: "kind", kind: clusterIndex })}` },
    createElement("div", {}, ...items.map(createThumbnail)),
    createElement("span", {}, formatCount(total, noun), createElement("small", {}, label)),
  );
}

async function loadClusterListView() {
  const clusters = await requestApi("kinds");
  return {
    title: "Clusters of similar videos",
    actions: [createViewLink("All videos", { view: "all" })],
    cards: clusters.map(createClusterCard),
  };
}

async function loadAllVideosView() {
  return { title: "All videos", ...(await loadPage("segments", {})) };
}

async function loadClusterView({ kind }) {
  const page = await loadPage("segments", { kind });
  return {
    title: `${formatCount(page.total, "clip")} in this cluster`,
    note: "The most typical clips are first.",
    actions: [createSelectAllButton()],
    ...page,
  };
}

async function loadTextSearchView({ text }) {
  const results = await requestApi(`search?${toQueryString({ text, k: PAGE_SIZE })}`);
  return createSearchView(`“${text}”`, results);
}

async function loadSimilarSearchView({ video, start, end }) {
  const queryString = toQueryString({ start, end, k: PAGE_SIZE });
  const results = await requestApi(`videos/${encodeURIComponent(video)}/similar?${queryString}`);
  return createSearchView("More like this", results);
}

async function loadFileSearchView() {
  if (!queryFile) throw new Error("Drop an image or a video to search with it.");
  const { name, size } = queryFile;
  if (size > indexSummary.upload_limit) {
    throw new Error(`${name} exceeds the upload limit of ${indexSummary.upload_limit / BYTES_PER_MEGABYTE} MB.`);
  }
  const results = await requestApi(`search?${toQueryString({ name, k: PAGE_SIZE })}`, queryFile);
  return createSearchView(`Similar to ${name}`, results);
}

async function loadActiveLearningView(_parameters, { reload }) {
  const { items } = await requestApi("next");
  const instructions = indexSummary.classes.length
    ? "Accept a suggestion with Ctrl+Enter, or correct it by typing a class or its number."
    : "Select a video and type its class.";
  return {
    title: "Most useful to label next",
    note: items.length
      ? `Each of these represents many videos whose labels are uncertain. ${instructions}`
      : "All videos are labeled.",
    actions: [createElement("button", { onclick: () => reload() }, "Next batch")],
    cards: items.map((item) => createCard(item)),
  };
}

async function loadClassView({ label, confirmed = "false" }) {
  const page = await loadPage("labels", { label, confirmed });
  const showsConfirmed = confirmed === "true";
  const toggleText = showsConfirmed ? "Show suggested" : "Show confirmed";
  const hasSuggestions = !showsConfirmed && page.total > 0;
  return {
    title: `${label}: ${page.total} ${showsConfirmed ? "confirmed" : "suggested"}`,
    note: hasSuggestions ? "The most confident suggestions are first. Select the correct ones, and accept them." : "",
    actions: [
      createViewLink(toggleText, { view: "class", label, confirmed: !showsConfirmed }),
      createSelectAllButton(),
    ],
    ...page,
  };
}

function createDuplicatePairCard(pair) {
  const [first, second] = pair;
  const overlap = `${(first.end - first.start).toFixed(1)} s shared, ${formatPercent(first.score)} similar`;
  return createElement(
    "button",
    { className: "duplicate-pair", onclick: () => openViewer(pair) },
    ...pair.map((item) => createElement("figure", {}, createThumbnail(item), createCaption(item))),
    createElement("small", {}, first.video === second.video ? "Identical files" : overlap),
  );
}

async function loadDuplicatesView(_parameters, { isCurrent }) {
  let duplicates = await requestApi("duplicates");
  while (!duplicates.ready && isCurrent()) {
    getElement("#note").textContent = "Comparing the videos. The first comparison decodes each of them.";
    await sleep(DUPLICATES_POLL_INTERVAL_MS);
    duplicates = await requestApi("duplicates");
  }
  const cards = duplicates.pairs.map(createDuplicatePairCard);
  const title = cards.length ? `${formatCount(cards.length, "pair")} with shared footage` : "No videos share footage";
  return { title, cards };
}

/**
 * The loader for each value of the URL's `view` parameter.
 *
 * A loader receives the URL's parameters and `{ isCurrent, reload }`. `isCurrent()` is false once the user has
 * navigated elsewhere, and `reload()` loads the current view again.
 * @type {Object<string, function(object, object): Promise<View>>}
 */
export const VIEW_LOADERS = {
  kinds: loadClusterListView,
  kind: loadClusterView,
  all: loadAllVideosView,
  text: loadTextSearchView,
  like: loadSimilarSearchView,
  file: loadFileSearchView,
  next: loadActiveLearningView,
  class: loadClassView,
  duplicates: loadDuplicatesView,
};
