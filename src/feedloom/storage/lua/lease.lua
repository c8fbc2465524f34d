-- The build lease. It blocks other builders until it expires. Its holder loses the right to publish only when another
-- builder acquires it, so a builder that was only delayed can continue.
-- KEYS: the lease, its last holder, the current generation; in one slot.
-- ARGV: the builder's name, which is also its generation's; the TTL in milliseconds; "take", "renew", "publish" or
--   "release".
-- Returns 1, or 0 if another builder holds the lease.
local name = ARGV[1]
local action = ARGV[3]
if action == 'take' then
  if (redis.call('GET', KEYS[1]) or name) ~= name then return 0 end
  redis.call('SET', KEYS[2], name)
elseif redis.call('GET', KEYS[2]) ~= name then
  return 0
elseif action == 'publish' then
  redis.call('SET', KEYS[3], name)
elseif action == 'release' then
  redis.call('DEL', KEYS[1])
  return 1
end
redis.call('SET', KEYS[1], name, 'PX', ARGV[2])
return 1
