-- Compare-and-set of a namespace's format marker. A change also revokes the build lease, so that a build which began
-- on unconverted data cannot publish.
-- KEYS: the marker, the build lease, the lease's last holder; in one slot. ARGV: the expected marker, the new marker.
-- Returns the marker after the call.
if redis.call('GET', KEYS[1]) == ARGV[1] then
  redis.call('SET', KEYS[1], ARGV[2])
  redis.call('DEL', KEYS[2], KEYS[3])
end
return redis.call('GET', KEYS[1])
