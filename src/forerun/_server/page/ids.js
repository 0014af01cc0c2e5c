// Names and times for stored records.

const spelled = (numbers) => Array.from(numbers, (n) => (n >>> 0).toString(36)).join("");

export const newId = () => spelled(crypto.getRandomValues(new Uint32Array(2)));

/** The same name for the same values. Stored names depend on it, so it can never change. */
export function digest(...values) {
  const text = JSON.stringify(values);
  let [a, b] = [0x811c9dc5, text.length];
  for (let index = 0; index < text.length; index++) {
    a = Math.imul(a ^ text.charCodeAt(index), 0x01000193);
    b = Math.imul(b ^ a, 0x9e3779b1);
    b ^= b >>> 15;
  }
  return spelled([a, b]);
}

let latest = 0;
/** The time in milliseconds, later at every call. */
export const stamp = () => (latest = Math.max(Date.now(), latest + 0.01));
