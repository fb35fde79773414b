"""Which of a model's workers may run a job, given who else is alive."""

from dataclasses import dataclass

from ..schemas.wire import Accepted, Capacity, Fingerprint


@dataclass(frozen=True, slots=True)
class Placement:
    # The workers that take new jobs.
    workers: frozenset[Capacity] = frozenset()
    # What the API replicas now render for. Empty unless that is known of them all.
    advertised: frozenset[Fingerprint] = frozenset()

    def obstacle(self, worker: Capacity, job: Accepted) -> str | None:
        """Why this worker does not take the job, if there is a reason."""
        if problem := self._hard_obstacle(worker, job):
            return problem
        if problem := _soft_obstacle(worker, job):
            others = (each for each in self.workers if not self._hard_obstacle(each, job))
            return problem if any(not _soft_obstacle(each, job) for each in others) else None
        return None

    def _hard_obstacle(self, worker: Capacity, job: Accepted) -> str | None:
        """Why the worker cannot run the job at all, if it cannot."""
        if worker.fingerprint.lacks(job.lora):
            return f"the workers lack the adapter {job.lora}"
        part = worker.fingerprint.mismatch(job.fingerprint)
        if part and not self._inherits(worker, job):
            return f"the workers' {part} and the API's do not match"
        if is_for_another_tokenizer(worker, job):
            return None  # It takes the job only to end it.
        if job.as_messages and not worker.upstream:
            return (
                "it has images or is for --upstream-mode chat, and no worker runs with --upstream"
            )
        if job.needs_vision and worker.upstream:
            return "its images are for the built-in engine, and every worker runs with --upstream"
        if job.ticket_in_file and worker.wrong_store:
            return "its prompt is in the file store, and the workers' --files-url is another"
        if job.pool and job.pool.in_file and worker.wrong_store:
            return "its vectors go to the file store, and the workers' --files-url is another"
        # An answer needs room for one token at least.
        needed = job.pool.longest_input if job.pool else max(job.prompt_lengths) + 1
        # The length of messages is an estimate, and the upstream judges it.
        if not job.as_messages and needed > worker.max_model_len:
            return f"the prompt does not fit the workers' context of {worker.max_model_len} tokens"
        return None

    def _inherits(self, worker: Capacity, job: Accepted) -> bool:
        """Whether the job's model or adapter has been replaced by this worker's."""
        advertised = {each.of(job.lora) for each in self.advertised if not each.lacks(job.lora)}
        others = (each.fingerprint for each in self.workers if not each.fingerprint.lacks(job.lora))
        return (
            job.fingerprint not in advertised
            and any(not worker.fingerprint.mismatch(each) for each in advertised)
            and all(each.mismatch(job.fingerprint) for each in others)
        )


def is_for_another_tokenizer(worker: Capacity, job: Accepted) -> bool:
    return worker.fingerprint.mismatch(job.fingerprint) == "tokenizer"


def _soft_obstacle(worker: Capacity, job: Accepted) -> str | None:
    """Why a job is better left to another worker, if there is one without this obstacle."""
    if job.stated_max_tokens and max(job.prompt_lengths) + job.max_tokens > worker.max_model_len:
        return "its answer may not fit this worker's context"
    if job.scored and worker.wrong_store:
        return "its log probabilities may need the file store"
    return None
