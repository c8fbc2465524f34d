-- Appends `payload` to the stream `log`. Returns the entry's sequence number, its id, and the previous entry's id.
-- An id is "<sequence number>-<random token>". An entry's one field is named after the previous id, so a reader can
-- detect a gap, or a history that a failover rewrote. The key `head` holds the last id, and shares the log's slot.
local function append_entry(log, head, increment, token, payload)
  local previous_id = redis.call('GET', head)
  if not previous_id then
    previous_id = '0-0'
    redis.call('DEL', log)
  end
  local sequence_number = tonumber(string.match(previous_id, '^%d+')) + increment
  local id = string.format('%.0f-%s', sequence_number, token)
  redis.call('XADD', log, id, previous_id, payload)
  redis.call('SET', head, id)
  return sequence_number, id, previous_id
end

