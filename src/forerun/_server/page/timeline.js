// Where an answer's time went.

import { element } from "./dom.js";

export const counted = (number, one, many = `${one}s`) => `${number} ${number === 1 ? one : many}`;

function duration(milliseconds) {
  if (milliseconds >= 1000) return `${(milliseconds / 1000).toFixed(2)} s`;
  return `${milliseconds.toFixed(milliseconds < 10 ? 1 : 0)} ms`;
}

export function timeline(stats) {
  const cached = stats.cached_tokens ? `, ${stats.cached_tokens} cached` : "";
  const rate = stats.decode_tps ? `, ${stats.decode_tps.toFixed(1)} tokens/s` : "";
  const phases = [
    ["Queue", stats.queue_ms, ""],
    ...(stats.vision_ms > 0 ? [["Pictures", stats.vision_ms, ""]] : []),
    ["Prefill", stats.prefill_ms, ` · ${counted(stats.prompt_tokens, "token")}${cached}`],
    ["Decode", stats.decode_ms, ` · ${counted(stats.generated_tokens, "token")}${rate}`],
  ];
  const bar = element("div", { className: "bar" });
  const legend = element("ul", { className: "legend" });
  for (const [name, time, detail] of phases) {
    const className = name.toLowerCase();
    const part = element("span", { className, title: `${name} ${duration(time)}` });
    part.style.flexGrow = (1000 * time) / stats.total_ms;
    bar.append(part);
    legend.append(element("li", { className }, [`${name} `, element("b", {}, [duration(time)]), detail]));
  }
  return element("div", { className: "timeline" }, [bar, legend]);
}

export function summary(stats, seed) {
  const guesses = `${stats.accepted_tokens} of ${counted(stats.drafted_tokens, "guess", "guesses")} kept`;
  const parts = [`First token in ${duration(stats.ttft_ms)}`, stats.drafted_tokens && guesses];
  return [...parts, `seed ${seed}`].filter(Boolean).join(" · ");
}
