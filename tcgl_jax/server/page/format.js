/** @file Formatting of numbers and times for display. */

/** Formats a fraction as a percentage. It is capped at 99%, so that an estimate never appears certain. */
export const formatPercent = (fraction) => `${Math.min(99, Math.round(100 * fraction))}%`;

/** Formats a count with a singular or plural noun, such as "1,200 videos". */
export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

const padToTwoDigits = (number) => String(number).padStart(2, "0");

/** Formats a time in seconds as m:ss or h:mm:ss. */
export function formatTime(totalSeconds) {
  const hours = Math.floor(totalSeconds / 3600);
  const minutes = Math.floor((totalSeconds / 60) % 60);
  const seconds = padToTwoDigits(Math.floor(totalSeconds % 60));
  return hours ? `${hours}:${padToTwoDigits(minutes)}:${seconds}` : `${minutes}:${seconds}`;
}

/** Formats a time range, such as "0:10–0:20". */
export const formatRange = ({ start, end }) => `${formatTime(start)}–${formatTime(end)}`;
