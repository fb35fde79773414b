// The list of jobs at #/jobs and one job at #/jobs/ID, each beside the box for trying a prompt.

import { h } from "../shell/dom.js";
import { getCached } from "../shell/service.js";
import { jobPage } from "./job.js";
import { jobList, loadJobs } from "./list.js";
import { OpenJob } from "./open_job.js";
import { promptBox } from "./prompt.js";

export function jobsView() {
  let open = null, listQuery = {};

  function leave() {
    open?.close();
    open = null;
  }

  async function load(place) {
    const [, id] = place.path;
    if (open?.id !== id) leave();
    if (id) open ??= new OpenJob(id);
    else listQuery = place.query;
    const [models, shown] = await Promise.all([getCached("/v1/models"), id ? open.load(place) : loadJobs(place)]);
    return { shown, writers: models.data.filter((each) => each.task === "generate").map((each) => each.id) };
  }

  function draw({ shown, writers }, place) {
    const isOneJob = place.path.length > 1;
    return h("div.jobs", { class: isOneJob && "one-job" },
      writers.length > 0 && promptBox(writers),
      isOneJob ? jobPage(shown, place, listQuery) : jobList(shown, place));
  }

  return { load, draw, leave };
}
