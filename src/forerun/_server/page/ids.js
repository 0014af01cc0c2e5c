// Names and times for stored records.

const spelled = (numbers) => Array.from(numbers, (n) => (n >>> 0).toString(36)).join("");

export const newId = () => spelled(crypto.getRandomValues(new Uint32Array(2)));

function hashed(length, numberAt) {
  let [a, b] = [0x811c9dc5, length];
  for (let index = 0; index < length; index++) {
    a = Math.imul(a ^ numberAt(index), 0x01000193);
    b = Math.imul(b ^ a, 0x9e3779b1);
    b ^= b >>> 15;
  }
  return spelled([a, b]);
}

/** The same name for the same values. Stored names depend on it, so it can never change. */
export function digest(...values) {
  const text = JSON.stringify(values);
  return hashed(text.length, (index) => text.charCodeAt(index));
}

/** Not SHA-256, which a browser withholds from a page that came over HTTP from another machine. */
export const digestBytes = (bytes) => `${hashed(bytes.length, (index) => bytes[index])}.${bytes.length}`;

let latest = 0;
/** The time in milliseconds, later at every call. */
export const stamp = () => (latest = Math.max(Date.now(), latest + 0.01));
