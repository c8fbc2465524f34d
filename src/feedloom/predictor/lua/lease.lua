-- Only the holder of the lease may write lists, so a stalled process cannot overwrite newer ones.
-- KEYS (one slot): lease, lists, catalogue, removals.
-- ARGV: token, the lease's TTL in milliseconds, then an action and its arguments:
--   "acquire", "renew" or "release"
--   "write", the number of fields to delete, those fields, then field-value pairs to set
--   "set_max_length", an upper bound on the entries in a list
--   "clear_settings"
--   "commit", the lists' settings, the number of oldest removals to drop, the storage format, and that upper bound
-- "release" and "commit" delete the lease; every other action renews it.
-- Returns 1 if the token held or acquired the lease, else 0.
local lease_key = KEYS[1]
local lists_key = KEYS[2]
local catalogue_key = KEYS[3]
local removals_key = KEYS[4]
local token = ARGV[1]
local ttl_milliseconds = ARGV[2]
local action = ARGV[3]

local holder = redis.call('GET', lease_key)
if holder ~= token and (holder or action ~= 'acquire') then return 0 end

if action == 'write' then
  local last_deleted = 4 + tonumber(ARGV[4])
  if last_deleted > 4 then redis.call('HDEL', lists_key, unpack(ARGV, 5, last_deleted)) end
  if #ARGV > last_deleted then redis.call('HSET', lists_key, unpack(ARGV, last_deleted + 1)) end
elseif action == 'set_max_length' then
  redis.call('HSET', catalogue_key, 'longest', ARGV[4])
elseif action == 'clear_settings' then
  redis.call('HDEL', catalogue_key, 'settings')
elseif action == 'commit' then
  redis.call('HSET', catalogue_key, 'settings', ARGV[4], 'format', ARGV[6], 'longest', ARGV[7])
  redis.call('LTRIM', removals_key, ARGV[5], '-1')
end

if action == 'commit' or action == 'release' then
  redis.call('DEL', lease_key)
else
  redis.call('SET', lease_key, token, 'PX', ttl_milliseconds)
end
return 1
