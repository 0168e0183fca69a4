# It goes on where it stopped, so the warning of the time limit only has to end the wait.
trap : USR1
start -m mome_launch prepare "${arguments[@]}"
wait "$step" && exit 0
((attempt < retries)) && requeue
exit 1
