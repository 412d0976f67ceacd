/** Requests to the server. Addresses are relative, so that each carries the token of the page's own. */

export class RequestError extends Error {
  /**
   * @param {string} message
   * @param {boolean} mayPass Whether the same request may succeed later.
   */
  constructor(message, mayPass) {
    super(message);
    this.mayPass = mayPass;
  }
}

/**
 * @param {string} route
 * @param {object} [body]
 * @returns {Promise<any>}
 */
export async function call(route, body = {}) {
  const stopped = "Rarebox is not answering. If you stopped it, run the same command again and use the new address.";
  const response = await fetch(`api/${route}`, { method: "POST", body: JSON.stringify(body) }).catch(() => null);
  if (!response || response.status === 403) throw new RequestError(stopped, true);
  const content = await response.json().catch(() => ({ error: "Rarebox failed. Its terminal says why." }));
  if (!response.ok) throw new RequestError(content.error, response.status >= 500);
  return content;
}

/**
 * @param {string} image
 * @param {"whole" | "thumbnail"} kind
 */
export const pictureUrl = (image, kind) => `api/picture?image=${image}&kind=${kind}`;

/** @param {Crop} crop */
export function cropUrl({ image, box: { xyxy: [x0, y0, x1, y1] } }) {
  return `api/picture?image=${image}&kind=crop&x0=${x0}&y0=${y0}&x1=${x1}&y1=${y1}`;
}
