-- Deletes a change log's entries before a position, including their bytes. XTRIM alone only flags the entries of a
-- partly trimmed node, so they would still reach snapshots. This copies the other entries to a new stream, a bounded
-- batch per call, and then renames that over the log. Ids and fields stay the same, so readers are unaffected.
-- KEYS: the log, the temporary copy, and optionally the log's trim marker; all in one slot.
-- ARGV: the first position to keep; "1" on the first call, to discard the copy of an interrupted run.
-- Returns 1 when finished, or 0 if it must be called again.
-- The file before this one defines `first_kept_id` and `rewrite_payload`.
local log = KEYS[1]
local copy = KEYS[2]
local marker = KEYS[3]
local BATCH_SIZE = 8
local MAX_BYTES = 1048576
local ENTRY_OVERHEAD_BYTES = 1024
local COPY_TTL_SECONDS = 60

local function get_last_id(stream)
  local entry = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
  return entry and entry[1]
end

redis.call('XTRIM', log, 'MINID', first_kept_id)
if ARGV[2] == '1' then redis.call('DEL', copy) end
local cursor = get_last_id(copy)
local byte_count = 0
repeat
  if byte_count > MAX_BYTES then
    redis.call('EXPIRE', copy, COPY_TTL_SECONDS)
    return 0
  end
  local entries = redis.call('XRANGE', log, cursor and '(' .. cursor or '-', '+', 'COUNT', BATCH_SIZE)
  for _, entry in ipairs(entries) do
    local previous_id, payload = unpack(entry[2])
    cursor = entry[1]
    byte_count = byte_count + #payload + ENTRY_OVERHEAD_BYTES
    redis.call('XADD', copy, cursor, previous_id, rewrite_payload(cursor, payload))
  end
until #entries < BATCH_SIZE

if cursor ~= get_last_id(log) then -- the log was reset during the copy
  redis.call('DEL', copy)
  return 0
elseif cursor then
  redis.call('RENAME', copy, log)
  redis.call('PERSIST', log)
else
  redis.call('DEL', log)
end
if marker and redis.call('GET', marker) == ARGV[1] then redis.call('DEL', marker) end
return 1
