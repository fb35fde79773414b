"""The Responses API. A response is a job, so any replica serves it while that is kept."""
