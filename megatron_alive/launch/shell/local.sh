# shellcheck shell=bash
# A local job has no batch script, and copies the code itself. The file `pid` shows that it is running.
cp -R "${alive_staged?}" "${0%/*}/../code" && cd "${0%/*}/../code" || exit
printf %s $$ > .pid && mv .pid pid
