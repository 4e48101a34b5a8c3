#!/usr/bin/env bash
# Drops this host's page cache, and prints the host's name only if the kernel counted the drop.
drops() { grep '^drop_pagecache ' /proc/vmstat; }
before=$(drops)
sync
{ echo 3 >/proc/sys/vm/drop_caches || sudo -n /sbin/sysctl vm.drop_caches=3; } >/dev/null 2>&1
if [ "$(drops)" != "$before" ]; then
  uname -n
else
  echo "rn50: could not drop the caches of $(uname -n), so cache_clear will be false" >&2
fi
