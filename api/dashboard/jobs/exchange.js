// A job's inputs, each with what the model made of it.

import { h } from "../shell/dom.js";
import { count, plural } from "../shell/format.js";
import { pager } from "../shell/navigation.js";
import { badge, card, note, table } from "../shell/widgets.js";

const ENDINGS = { length: "cut at the token limit", content_filter: "filtered" };

export function exchange({ job, inputs, open }, place) {
  const scores = scoresIn(open.result), total = inputs.total ?? 1;
  const choicesOf = ({ index }) => Array.from({ length: inputs.n }, (_, each) => index * inputs.n + each);
  const answers = (indexes) => indexes.map((index, at) => choice(index, indexes.length > 1 ? `Choice ${at + 1}` : "Answer", job, open));
  // A prompt's end is where the question is.
  const input = (each) => h("div.stack.exchange", { key: each.index },
    text(total > 1 || !inputs.n ? `Input ${count(each.index + 1)}` : "Prompt", each.text, "prompt", {
      aside: plural(each.tokens, "token"), showsEnd: inputs.n > 0,
    }),
    answers(choicesOf(each)));
  return [
    inputs.dimensions && card("Vectors", null, h("p", { id: "vectors" },
      `${plural(total, "vector")} of ${plural(inputs.dimensions, "dimension")}`, job.status === "completed" ? "" : " asked for")),
    scores && card("Scores", null, scoreTable(scores)),
    card(total > 1 ? plural(total, "input") : null, null,
      open.problem && open.problem !== inputs.problem && note("bad", open.problem),
      // Without the inputs, nothing says whose choice is whose.
      inputs.problem ? [note("bad", inputs.problem), answers(Object.keys(open.choices))] : inputs.data.map(input),
      pager(place, inputs)),
  ];
}

// A box keeps to its end by its style alone, which forces no layout.
function text(title, content, kind, { aside, showsEnd }) {
  return h("section.text", { class: kind, "aria-label": title },
    h("div.row", h("h3.grow", title), aside && h("span.quiet", aside)),
    h("pre", { class: showsEnd && "shows-end", tabindex: 0 }, h("span", content)));
}

function choice(index, title, job, { choices, result, wasLive: showsEnd }) {
  const { text: answer, reasoning, calls } = choices[index] ?? { text: "", reasoning: "", calls: [] };
  const ending = ENDINGS[result?.choices?.[index]?.finish_reason];
  const isOnlyCalls = calls.length > 0 && !answer.trim();
  return h("div.stack", { key: index },
    reasoning && text(title === "Answer" ? "Thinking" : `${title}, thinking`, reasoning, "thinking", { showsEnd }),
    !isOnlyCalls && (answer || job.started_at) && text(title, answer, "answer", { aside: ending && badge(ending, "warn"), showsEnd }),
    calls.map((call) => text(`${title === "Answer" ? "Tool call" : `${title}, tool call`}: ${call.name}`, call.arguments, "call", { showsEnd })));
}

// Rerank gives `results`, best first, and score gives `data`.
const scoresIn = (result) => result?.results ?? (result?.data?.[0]?.object === "score" ? result.data : null);

const scoreTable = (rows) => h("div.scores", { tabindex: 0 }, table({
  label: "Scores", rows, key: (row) => row.index,
  columns: [
    { title: "Document", cell: (row) => count(row.index + 1) },
    { title: "Score", cell: (row) => (row.relevance_score ?? row.score).toFixed(4) },
  ],
}));
