/** @file The client for the server's JSON API. `schemas.py` defines the bodies. All times are in seconds. */

/**
 * A time range in an indexed video, with its labels.
 * @typedef {object} Item
 * @property {string} video The video's ID.
 * @property {string} path The path, relative to the indexed directory.
 * @property {number} start
 * @property {number} end
 * @property {number} seconds The duration of the whole video.
 * @property {?number} score The similarity, for a search result or a duplicate.
 * @property {?string} label
 * @property {boolean} confirmed False if the label is only suggested.
 * @property {?number} confidence The probability of a suggested label.
 * @property {{start: number, end: number, label: string}[]} ranges The confirmed labels that overlap the item.
 */

const HTTP_NO_CONTENT = 204;

/** Encodes an object of parameters as a URL query string. */
export const toQueryString = (parameters) => new URLSearchParams(parameters).toString();

function createRequestOptions(body) {
  if (body === undefined) return {};
  const isFile = body instanceof Blob;
  return {
    method: "POST",
    headers: { "content-type": isFile ? "application/octet-stream" : "application/json" },
    body: isFile ? body : JSON.stringify(body),
  };
}

/**
 * Sends a request to the API.
 * @param {string} path The route after `/api/`, with its query string.
 * @param {Blob|object} [body] A file or a JSON value to POST. Without it, the method is GET.
 * @returns {Promise<*>} The parsed response, or null if it has no content.
 * @throws {Error} If the request fails. The message is suitable for the user.
 */
export async function requestApi(path, body) {
  const response = await fetch(`/api/${path}`, createRequestOptions(body)).catch(() => {
    throw new Error("The server is not responding. Check that tcgl serve is still running.");
  });
  if (!response.ok) {
    const errorBody = await response.json().catch(() => ({}));
    throw new Error(errorBody.detail ?? response.statusText);
  }
  return response.status === HTTP_NO_CONTENT ? null : response.json();
}

/**
 * Returns the URL of an image or a video for an item.
 * @param {Item} item
 * @param {"thumbnail"|"preview"|"clip"|"file"} resource
 * @param {object} [parameters] The route's query parameters.
 */
export function getMediaUrl(item, resource, parameters = {}) {
  return `/api/videos/${item.video}/${resource}?${toQueryString(parameters)}`;
}
