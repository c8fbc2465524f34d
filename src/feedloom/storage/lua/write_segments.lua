-- Extends `compare_and_set`, for the script that follows, to write the segments of its one document too.
-- KEYS ends with the segments. ARGV ends with the changed segments, of which a deleted one has only its position;
--   "1" to delete all stored segments first; and the number of changed segments.
local POSITION_BYTES = 17
local segments_key = KEYS[#KEYS]
local KEYS = {unpack(KEYS, 1, #KEYS - 1)}
local write_fields = compare_and_set

local function compare_and_set(key, start)
  local is_written, has_conflict, next_start = write_fields(key, start)
  if is_written then
    if ARGV[#ARGV - 1] == '1' then redis.call('DEL', segments_key) end
    for index = #ARGV - 1 - ARGV[#ARGV], #ARGV - 2 do
      local position = string.sub(ARGV[index], 1, POSITION_BYTES)
      redis.call('ZREMRANGEBYLEX', segments_key, '[' .. position, '(' .. position .. '\255')
      if #ARGV[index] > POSITION_BYTES then redis.call('ZADD', segments_key, 0, ARGV[index]) end
    end
    local ttl_ms = redis.call('PTTL', key)
    if ttl_ms > 0 then redis.call('PEXPIRE', segments_key, string.format('%.0f', ttl_ms)) end
    if redis.call('EXISTS', segments_key) == 0 then redis.call('HDEL', key, 'seg') end
  end
  return is_written, has_conflict, next_start
end

