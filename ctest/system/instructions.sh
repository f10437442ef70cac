# shellcheck shell=bash
# No kind of call takes more instructions than bench/budgets.txt allows.
# time-limit: 400
exec bench/instructions
