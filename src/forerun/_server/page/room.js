// Keeping room for an answer, by the rule of the terminal's Conversation.fit.

const MOST_RESERVED = 1024; // tokens kept free for an answer whose length is not set

/** The most tokens that a prompt should have. `wanted` is max_tokens, if that is set. */
export function promptLimit(room, wanted) {
  const share = Math.floor(room / (wanted ? 2 : 4));
  return room - Math.max(1, Math.min(wanted || MOST_RESERVED, share));
}

/**
 * How many of the oldest turns to drop, from `least` to `most`. `count(dropped)` resolves to the
 * tokens of the prompt without them.
 */
export async function turnsToDrop(count, limit, least, most) {
  if (least === most || (await count(least)) <= limit) return least;
  // A drop invalidates the prefix cache, so make room for several turns at once.
  for (least += 1; least < most; ) {
    const middle = (least + most) >> 1;
    if ((await count(middle)) <= Math.floor((limit * 3) / 4)) most = middle;
    else least = middle + 1;
  }
  return most;
}
