#!/bin/sh
# Usage: digest.sh TICKETS.csv [more flags of `fairlane run`]
# Classifies the tickets into classified.csv, and writes a digest for each topic into digest.md.
exec fairlane run \
  --prompt-file "$(dirname "$0")/prompt.txt" --schema "$(dirname "$0")/schema.json" \
  -o classified.csv \
  --group-by topic --reduce-output digest.md \
  --reduce 'Customers reported these {topic} problems:

{answers}

Summarise them in one short paragraph, starting with the most common problem.' \
  --start-at 02:00 --finish-by 08:00 \
  "$@"
