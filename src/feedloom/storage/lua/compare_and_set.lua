-- Writes the document `key` if its version is still the one that was read.
-- Its arguments, from ARGV[start]: the version read, the new version, the TTL in seconds (0 sets none), the number of
--   arguments that are fields and values to set, the number that are fields to delete, and then those arguments.
-- Returns whether it wrote, whether it found a conflict, and the index in ARGV that follows its arguments.
local function compare_and_set(key, start)
  local new_version = ARGV[start + 1]
  local ttl_seconds = ARGV[start + 2]
  local deletions_start = start + 5 + ARGV[start + 3]
  local next_start = deletions_start + ARGV[start + 4]
  local version = redis.call('HGET', key, 'v') or ''
  if version ~= ARGV[start] then
    -- A version lists its latest writers' 8-byte tokens. If it has this call's, the call is a resend that succeeded.
    return false, not string.find(version, string.sub(new_version, 1, 8), 1, true), next_start
  end
  redis.call('HSET', key, 'v', new_version, unpack(ARGV, start + 5, deletions_start - 1))
  if next_start > deletions_start then redis.call('HDEL', key, unpack(ARGV, deletions_start, next_start - 1)) end
  if ttl_seconds ~= '0' then redis.call('EXPIRE', key, ttl_seconds, version == '' and 'NX' or 'GT') end
  return true, false, next_start
end
