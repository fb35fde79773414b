"""A service in memory, for runs that need many rows or a change at an exact moment."""

import itertools
import json

from fairlane.client import FairlaneError


def words_in(body):
    """It counts each word as a token, and five for the template."""
    return 5 + sum(len(each["content"].split()) for each in body["messages"])


class ScriptedService:
    """Its batches run when they are polled, unless it `is_paused`."""

    def __init__(self, answer=lambda prompt: prompt.upper(), context=10_000):
        self.answer, self.context = answer, context
        self.fingerprints = {"m": {"weights": "w"}}
        self.alias = "m"
        self.files, self.batches, self.by_key = {}, {}, {}
        # The bodies that have run.
        self.ran = []
        self.is_paused = False
        self.max_batches = 100
        # Functions to call once, just before and just after a call such as "POST /v1/batches".
        self.before, self.after = {}, {}
        self._ids = itertools.count()

    @property
    def prompts(self):
        return [each["messages"][-1]["content"] for each in self.ran]

    @property
    def open_batches(self):
        return [each for each in self.batches.values() if each["status"] == "in_progress"]

    def request(self, method, path, params=None, *, idempotency_key=None, save_to=None, **body):
        self.before.pop(f"{method} {path}", lambda: None)()
        reply = self._route(method, path.split("/")[1:], idempotency_key, save_to, body)
        self.after.pop(f"{method} {path}", lambda: None)()
        return reply

    def add_batch(self, id, file_id, model, **fields):
        self.batches[id] = fields | {
            "id": id,
            "status": "in_progress",
            "model": model,
            "input_file_id": file_id,
            "output_file_id": f"{id}-output",
            **dict.fromkeys(("error_file_id", "on_track", "expected_end_at")),
            "request_counts": {"total": 0, "completed": 0, "failed": 0},
        }
        self.files[f"{id}-output"] = b""
        return self.batches[id]

    def work(self, most=None):
        """Runs this many more rows of each batch."""
        for batch in self.open_batches:
            lines, counts = self.files[batch["input_file_id"]].splitlines(), batch["request_counts"]
            due = lines[counts["completed"] :][:most]
            results = (self._result(json.loads(line), batch["model"]) for line in due)
            self.files[batch["output_file_id"]] += b"".join(results)
            counts.update(total=len(lines), completed=counts["completed"] + len(due))
            if counts["completed"] == len(lines):
                batch["status"] = "completed"

    def _result(self, line, model):
        self.ran.append(body := line["body"])
        text = self.answer(body["messages"][-1]["content"])
        if text is None or words_in(body) >= self.context:
            status, reply = 400, {"error": {"code": "refused", "message": "It was refused."}}
        else:
            words = text.split(" ")
            room = min(body.get("max_tokens", self.context), self.context - words_in(body))
            choice = {"message": {"content": " ".join(words[:room])}}
            choice["finish_reason"] = "length" if len(words) > room else "stop"
            usage = {"total_tokens": 1, "completion_tokens_details": {}}
            status, reply = 200, {"model": model, "choices": [choice], "usage": usage}
        result = {"custom_id": line["custom_id"], "error": None}
        return (
            json.dumps(result | {"response": {"status_code": status, "body": reply}}).encode()
            + b"\n"
        )

    def _route(self, method, path, key, save_to, body):
        match method, path:
            case "GET", ["v1", "models"]:
                roots = {name: name for name in self.fingerprints} | {"default": self.alias}
                return {"data": [self._model(*each) for each in roots.items()]}
            case "POST", ["tokenize"]:
                return {"count": words_in(body["json"]), "max_model_len": self.context}
            case "POST", ["v1", "jobs", "estimate"]:
                if words_in(json.loads(body["content"])["body"]) >= self.context:
                    raise FairlaneError("context_length_exceeded", "It is too long.", 400)
                return {}
            case "POST", ["v1", "files"]:
                (file := body["files"]["file"][1]).seek(0)
                self.files[id := f"file{next(self._ids)}"] = file.read()
                return {"id": id}
            case "GET", ["v1", "files", id, "content"]:
                return save_to.write(self.files[id])
            case "DELETE", ["v1", "files", id]:
                return self.files.pop(id)
            case "POST", ["v1", "batches"]:
                return self._create(key, dict(body["json"]))
            case "POST", ["v1", "batches", id, "cancel"]:
                if self.batches[id] in self.open_batches:
                    self.batches[id]["status"] = "cancelled"
                return self.batches[id]
            case "GET" | "PATCH", ["v1", "batches", id]:
                self.work(0 if self.is_paused else None)
                self.batches[id] |= body.get("json", {})
                return self.batches[id]
        raise AssertionError(path)

    def _create(self, key, fields):
        if key not in self.by_key:
            if len(self.open_batches) >= self.max_batches:
                raise FairlaneError("throttled", "Too many batches.", 429)
            name = json.loads(self.files[fields["input_file_id"]].splitlines()[0])["body"].get(
                "model"
            )
            model = name if name in self.fingerprints else self.alias
            batch = self.add_batch(f"batch{next(self._ids)}", fields["input_file_id"], model)
            batch |= fields
            self.by_key[key] = (fields, batch)
        assert self.by_key[key][0] == fields
        return self.by_key[key][1]

    def _model(self, name, root):
        fields = {"task": "generate", "thinks": False, "max_model_len": self.context}
        return fields | {"id": name, "root": root, "fingerprint": self.fingerprints[root]}
