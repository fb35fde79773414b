// How much of a month's budget is used.

import { h } from "../shell/dom.js";
import { count, dateTime, plural } from "../shell/format.js";
import { badge, card, meter, note } from "../shell/widgets.js";

const NEARLY = 0.8;
const isSpent = (budget) => budget.used_tokens >= (budget.tokens_per_month ?? Infinity);

export function budgetMeter(budget, tenant) {
  const { used_tokens: used, tokens_per_month: allowed } = budget;
  if (!allowed) return h("span", plural(used, "token"), h("span.quiet", ", no budget"));
  const tone = isSpent(budget) ? "bad" : used >= NEARLY * allowed ? "warn" : null;
  return h("div.budget",
    h("div.row",
      h("span.grow", `${count(used)} of ${plural(allowed, "token")}`),
      // Rounded down, so that 100% means spent.
      isSpent(budget) ? badge("spent", tone) : h("span.quiet", `${Math.floor((100 * used) / allowed)}%`)),
    meter(used / allowed, { tone, label: tenant ? `Budget used by ${tenant}` : "Budget used" }));
}

export function budgetCard(budget) {
  return card("This month's budget", null,
    budgetMeter(budget),
    isSpent(budget) && note("warn", "New jobs are refused until the count starts again, or an admin raises the budget."),
    h("p.quiet", `It counts input and output, with the prompts of unfinished jobs. The count starts again on ${dateTime(budget.resets_at)}.`));
}
