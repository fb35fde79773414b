#!/bin/sh
# Usage: digest.sh TICKETS.csv [more flags of `fairlane run`]
# Classifies the tickets into classified.csv, and writes a digest for each topic into digest.md.
exec fairlane run \
  --prompt-file "$(dirname "$0")/prompt.txt" --schema "$(dirname "$0")/schema.json" \
  -o classified.csv \
  --group-by topic --reduce-output digest.md \
  --reduce 'Support tickets about {topic}:

{answers}

In two or three sentences, tell the support team what the main problems in these tickets are.' \
  --start-at 02:00 --finish-by 08:00 \
  "$@"
