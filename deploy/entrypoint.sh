#!/bin/sh
# Runs tensorway. Unless it is told otherwise, a node listens on the container's own address, and not on every interface.
own=${HOSTNAME:-$(uname -n)}
export TENSORWAY_LISTEN="${TENSORWAY_LISTEN:-$own:7411}"
export TENSORWAY_METRICS_LISTEN="${TENSORWAY_METRICS_LISTEN:-$own:7412}"
export TENSORWAY_ADDRESS="${TENSORWAY_ADDRESS:-$TENSORWAY_LISTEN}"
exec tensorway "$@"
