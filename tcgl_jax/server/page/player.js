/** @file A video player. It plays the original file or, if the browser cannot, a sequence of transcoded clips. */

import { getMediaUrl, requestApi } from "./api.js";
import { createElement, sleep } from "./dom.js";
import { formatRange, formatTime } from "./format.js";

const CLIP_SECONDS = 6;
const MAX_CACHED_CLIP_COUNT = 8;
// Dragging the slider passes over many clips, so a clip is requested only after the position settles.
const SEEK_DEBOUNCE_MS = 120;
// A seek to the very end selects the last clip, not an empty one after it.
const END_MARGIN_SECONDS = 0.05;
// Chromium cannot seek in the last `origin` seconds of an MP4 whose timestamps start at `origin`.
const MAX_ORIGIN_SECONDS = 0.25;

const ignoreError = () => {};

/** Plays one video, with a timeline of its search matches and confirmed labels. All times are the index's. */
export class Player {
  #video;
  #slider;
  #playButton;
  #soundButton;
  #timeLabel;
  #selectedRangeBar;
  #confirmedRangeTrack;
  // The index's time is the video element's `currentTime` plus this offset.
  #offsetSeconds = 0;
  #isTranscoding = false;
  #isStopped = false;
  // Promises of transcoded clips by start time, oldest first.
  #clipCache = new Map();
  // Incremented by each seek, so that earlier seeks are abandoned.
  #seekId = 0;

  /**
   * Creates the player's `element`, and starts playback.
   * @param {import("./api.js").Item} item The video, and the time range at which to start.
   * @param {{start: number, end: number}[]} matches The search matches to highlight on the timeline.
   */
  constructor(item, matches) {
    this.item = item;
    this.#video = createElement("video", { playsInline: true, autoplay: true, muted: true });
    this.element = createElement(
      "figure",
      { className: "player" },
      createElement("figcaption", {}, item.path),
      this.#video,
      this.#createControls(matches),
    );
    this.#addEventHandlers();
    this.showSelectedRange(item);
    this.#showTime(item.start);
    this.#loadOriginalFile();
  }

  /** The playback position, in seconds. */
  get currentTime() {
    return this.#video.readyState ? this.#offsetSeconds + this.#video.currentTime : this.#slider.valueAsNumber;
  }

  /** Outlines a time range on the timeline. */
  showSelectedRange(range) {
    this.#positionBar(this.#selectedRangeBar, range);
  }

  /** Draws labeled time ranges below the timeline. */
  showConfirmedRanges(ranges) {
    const bars = ranges.map((range) => {
      const bar = createElement("i", { title: `${range.label} ${formatRange(range)}` }, range.label);
      return this.#positionBar(bar, range);
    });
    this.#confirmedRangeTrack.replaceChildren(...bars);
  }

  /** Stops playback, and releases the video's connection and memory. */
  stop() {
    this.#isStopped = true;
    this.#seekId++;
    this.#video.onerror = null;
    URL.revokeObjectURL(this.#video.src);
    this.#video.removeAttribute("src");
    this.#video.load();
  }

  #createControls(matches) {
    this.#playButton = createElement("button", { ariaLabel: "Play or pause" }, "❚❚");
    this.#soundButton = createElement("button", {}, "Sound on");
    this.#timeLabel = createElement("span");
    this.#slider = createElement("input", { type: "range", max: this.item.seconds, step: "any", ariaLabel: "Time" });
    this.#selectedRangeBar = createElement("i", { className: "selected-range" });
    this.#confirmedRangeTrack = createElement("div", { className: "confirmed-ranges" });
    const matchBars = matches.map((match) => this.#positionBar(createElement("i", { className: "match" }), match));
    const timeline = createElement("div", { className: "timeline" });
    timeline.append(...matchBars, this.#confirmedRangeTrack, this.#selectedRangeBar, this.#slider);
    const controls = createElement("div", { className: "controls" });
    controls.append(this.#playButton, timeline, this.#timeLabel, this.#soundButton);
    return controls;
  }

  #addEventHandlers() {
    const video = this.#video;
    this.#slider.oninput = () => this.#seekTo(this.#slider.valueAsNumber);
    this.#playButton.onclick = video.onclick = () => this.#togglePlayback();
    this.#soundButton.onclick = () => {
      video.muted = !video.muted;
    };
    video.onplay = video.onpause = () => {
      this.#playButton.textContent = video.paused ? "▶" : "❚❚";
    };
    video.onvolumechange = () => {
      this.#soundButton.textContent = video.muted ? "Sound on" : "Sound off";
    };
    video.ontimeupdate = () => this.#showTime(this.currentTime);
    video.onended = () => {
      const nextClipStart = this.#offsetSeconds + CLIP_SECONDS;
      if (this.#isTranscoding && nextClipStart < this.item.seconds) this.#seekTo(nextClipStart, { shouldPlay: true });
    };
    // If a browser lacks the video codec, it may play only the audio instead of reporting an error.
    video.onerror = video.onloadedmetadata = () => {
      if (video.error || !video.videoWidth) this.#startTranscoding();
    };
  }

  /** Positions an element over a time range of the timeline, and returns the element. */
  #positionBar(bar, { start, end }) {
    bar.style.left = `${(100 * start) / this.item.seconds}%`;
    bar.style.width = `${(100 * (end - start)) / this.item.seconds}%`;
    return bar;
  }

  #showTime(seconds) {
    this.#slider.value = seconds;
    this.#timeLabel.textContent = `${formatTime(seconds)} / ${formatTime(this.item.seconds)}`;
  }

  #togglePlayback() {
    if (this.#video.ended) this.#seekTo(this.item.start, { shouldPlay: true });
    else if (this.#video.paused) this.#video.play();
    else this.#video.pause();
  }

  async #loadOriginalFile() {
    const { origin } = await requestApi(`videos/${this.item.video}/timeline`);
    if (this.#isStopped) return;
    if (origin > MAX_ORIGIN_SECONDS) return this.#startTranscoding();
    this.#offsetSeconds = -origin;
    this.#video.src = `${getMediaUrl(this.item, "file")}#t=${this.#slider.valueAsNumber + origin}`;
  }

  /** Switches from the original file to transcoded clips. */
  #startTranscoding() {
    if (this.#isTranscoding) return;
    this.#isTranscoding = true;
    Object.assign(this.#soundButton, {
      disabled: true,
      textContent: "No sound",
      title: "This format is transcoded during playback",
    });
    this.#seekTo(this.#slider.valueAsNumber, { shouldPlay: true });
  }

  /** Returns a promise of the transcoded clip that starts at `clipStart`, as a Blob. */
  #fetchClip(clipStart) {
    if (!this.#clipCache.has(clipStart)) {
      const clipPromise = fetch(getMediaUrl(this.item, "clip", { start: clipStart })).then(async (response) => {
        if (!response.ok) throw new Error((await response.json()).detail);
        return response.blob();
      });
      this.#clipCache.set(clipStart, clipPromise);
      if (this.#clipCache.size > MAX_CACHED_CLIP_COUNT) {
        const [oldestClipStart] = this.#clipCache.keys();
        this.#clipCache.delete(oldestClipStart);
      }
    }
    return this.#clipCache.get(clipStart);
  }

  /** Moves the playback position. While transcoding, it loads the clip at that position and prefetches the next. */
  async #seekTo(seconds, { shouldPlay = !this.#video.paused } = {}) {
    const seekId = ++this.#seekId;
    const clipIndex = Math.floor(Math.min(seconds, this.item.seconds - END_MARGIN_SECONDS) / CLIP_SECONDS);
    const clipStart = clipIndex * CLIP_SECONDS;
    const isClipLoaded = clipStart === this.#offsetSeconds && this.#video.src.startsWith("blob:");
    this.#showTime(seconds);
    if (this.#isTranscoding && !isClipLoaded) {
      this.#video.pause();
      if (!this.#clipCache.has(clipStart)) await sleep(SEEK_DEBOUNCE_MS);
      if (seekId !== this.#seekId) return;
      const clip = await this.#fetchClip(clipStart);
      if (seekId !== this.#seekId) return;
      URL.revokeObjectURL(this.#video.src);
      Object.assign(this.#video, { autoplay: shouldPlay, src: URL.createObjectURL(clip) });
      this.#offsetSeconds = clipStart;
      if (clipStart + CLIP_SECONDS < this.item.seconds) this.#fetchClip(clipStart + CLIP_SECONDS).catch(ignoreError);
    } else if (shouldPlay) {
      this.#video.play().catch(ignoreError);
    }
    this.#video.currentTime = seconds - this.#offsetSeconds;
  }
}
