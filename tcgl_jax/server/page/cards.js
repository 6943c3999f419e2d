/** @file The parts of a card that display an item: its thumbnail, its caption and its label chips. */

import { getMediaUrl } from "./api.js";
import { createElement } from "./dom.js";
import { formatPercent, formatRange, formatTime } from "./format.js";

const MAX_PREVIEW_SECONDS = 4;
const MAX_THUMBNAIL_OFFSET_SECONDS = 1;
const HOVER_DELAY_MS = 150;
const WHOLE_VIDEO_TOLERANCE_SECONDS = 0.5;
const WHOLE_ITEM_TOLERANCE_SECONDS = 0.25;
const MAX_CONFIRMED_CHIP_COUNT = 4;

/** Returns whether an item has a label that is not confirmed. */
export const hasSuggestion = (item) => item.label !== null && !item.confirmed;

/** Returns whether `range` covers the time from `start` to `end`, except for `tolerance` seconds at either end. */
const isCovering = (range, start, end, tolerance) => range.start < start + tolerance && range.end > end - tolerance;

/** Creates an item's thumbnail, which plays a preview while the pointer is over it. */
export function createThumbnail(item) {
  const previewSeconds = Math.min(MAX_PREVIEW_SECONDS, item.end - item.start);
  const frameTime = item.start + Math.min(MAX_THUMBNAIL_OFFSET_SECONDS, previewSeconds / 2);
  const image = createElement("img", { loading: "lazy", alt: "", draggable: false });
  image.src = getMediaUrl(item, "thumbnail", { start: frameTime.toFixed(2) });
  const thumbnail = createElement("div", { className: "thumbnail" }, image);

  function playPreview() {
    const src = getMediaUrl(item, "preview", { start: item.start, seconds: previewSeconds });
    thumbnail.append(createElement("video", { muted: true, loop: true, autoplay: true, playsInline: true, src }));
  }

  let hoverTimer;
  thumbnail.onpointerenter = () => {
    hoverTimer = setTimeout(playPreview, HOVER_DELAY_MS);
  };
  thumbnail.onpointerleave = () => {
    clearTimeout(hoverTimer);
    thumbnail.querySelector("video")?.remove();
  };
  return thumbnail;
}

/** Creates an item's caption: its file name, and its time range or, for a whole video, its duration. */
export function createCaption(item) {
  const isWholeVideo = isCovering(item, 0, item.seconds, WHOLE_VIDEO_TOLERANCE_SECONDS);
  return createElement(
    "figcaption",
    { title: item.path },
    createElement("span", {}, item.path.split("/").at(-1)),
    createElement("small", {}, isWholeVideo ? formatTime(item.seconds) : formatRange(item)),
  );
}

function createChip(status, label, suffix) {
  return createElement("span", { className: `chip ${status}` }, createElement("span", {}, label), suffix);
}

/** Creates a chip for each confirmed range, with its times unless it covers the item, and one for a suggestion. */
export function createChips(item) {
  const chips = item.ranges.map((range) => {
    const coversItem = isCovering(range, item.start, item.end, WHOLE_ITEM_TOLERANCE_SECONDS);
    return createChip("confirmed", range.label, coversItem ? "✓" : `${formatRange(range)} ✓`);
  });
  if (chips.length > MAX_CONFIRMED_CHIP_COUNT) {
    const hiddenChips = chips.splice(MAX_CONFIRMED_CHIP_COUNT - 1);
    chips.push(createChip("confirmed", `${hiddenChips.length} more`, "✓"));
  }
  if (hasSuggestion(item)) chips.push(createChip("suggested", item.label, formatPercent(item.confidence)));
  return createElement("div", { className: "chips" }, ...chips);
}
