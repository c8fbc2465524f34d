-- Replaces catalogue records, each only if it is still the one that was read, and logs those that it replaced.
-- A record also conflicts if its author was forgotten and the caller did not state that time.
-- KEYS: the change log, its head, the copy of its last entry, its trim marker, the hash of erasure times, then the
--   shards; all in one slot.
-- ARGV: a token for the log; the log's minimum length; "1" to have the next build trim the earlier entries;
--   the number of forgotten authors that the caller knows of, and the key and time of each; then for each record: its
--   shard's index in KEYS, its field, the record read ("" for none) and the new one. A new one with no flags, in byte
--   73, deletes the field. The last argument is how many changes the log keeps for each record of one shard.
-- Returns the 0-based indices of the records that conflicted.
local conflicts = {}
local changed_records = {}
local known_times = {}
local first_record = 5 + 2 * tonumber(ARGV[4])
for index = 5, first_record - 1, 2 do known_times[ARGV[index]] = ARGV[index + 1] end
local has_forgotten_authors = redis.call('EXISTS', KEYS[5]) == 1

local function is_erasure_time_known(record)
  if not has_forgotten_authors then return true end
  local author = string.sub(record, 9, 16)
  local time = redis.call('HGET', KEYS[5], author)
  return not time or time == known_times[author]
end

for index = first_record, #ARGV - 1, 4 do
  local shard = KEYS[tonumber(ARGV[index])]
  local field = ARGV[index + 1]
  local record = ARGV[index + 3]
  if (redis.call('HGET', shard, field) or '') == ARGV[index + 2] and is_erasure_time_known(record) then
    if string.byte(record, 73) == 0 then redis.call('HDEL', shard, field) else redis.call('HSET', shard, field, record) end
    changed_records[#changed_records + 1] = record
  else
    conflicts[#conflicts + 1] = math.floor((index - first_record) / 4)
  end
end
if #changed_records > 0 then
  local payload = table.concat(changed_records)
  local sequence_number, id, previous_id = append_entry(KEYS[1], KEYS[2], #changed_records, ARGV[1], payload)
  if ARGV[3] == '1' then redis.call('SET', KEYS[4], id) end
  -- Every request reads the copy, so only a small entry gets one, and only for a minute.
  if #payload > 2048 then
    redis.call('DEL', KEYS[3])
  else
    redis.call('SET', KEYS[3], previous_id .. ' ' .. id .. ' ' .. payload, 'EX', 60)
  end
  local log_length = math.max(tonumber(ARGV[2]), redis.call('HLEN', KEYS[6]) * tonumber(ARGV[#ARGV]))
  local min_number = sequence_number - log_length
  if min_number > 0 then redis.call('XTRIM', KEYS[1], 'MINID', string.format('%.0f', min_number)) end
end
return conflicts
