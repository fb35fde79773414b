"""What a process keeps beside the log: the job view and the file store."""
