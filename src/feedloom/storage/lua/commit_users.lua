-- Writes user documents of one partition, and appends their summary deltas to its outbox.
-- KEYS: the outbox, its head, the partition's user set, and its event count log and head; then the documents.
-- ARGV: a token for the outbox; then for each document: the digest to add to the user set or "", the deltas or "", the
--   block for the event count log or "", and its arguments for `compare_and_set`.
-- Returns the 0-based indices of the documents that conflicted.
local ROW_BYTES = 24
local MAX_ENTRY_BYTES = ROW_BYTES * 32768

local conflicts = {}
local deltas = {}
local keys_with_deltas = {}
local count_blocks = {}
local start = 2
for index = 6, #KEYS do
  local is_written, has_conflict, next_start = compare_and_set(KEYS[index], start + 3)
  if has_conflict then conflicts[#conflicts + 1] = index - 6 end
  if is_written and ARGV[start] ~= '' then redis.call('SADD', KEYS[3], ARGV[start]) end
  if is_written and ARGV[start + 1] ~= '' then
    deltas[#deltas + 1] = ARGV[start + 1]
    keys_with_deltas[#keys_with_deltas + 1] = KEYS[index]
  end
  if is_written and ARGV[start + 2] ~= '' then count_blocks[#count_blocks + 1] = ARGV[start + 2] end
  start = next_start
end
if #count_blocks > 0 then append_entry(KEYS[4], KEYS[5], 1, ARGV[1], table.concat(count_blocks)) end
if #deltas > 0 then
  local rows = table.concat(deltas)
  local first_byte = 1
  while first_byte <= #rows do
    local last_byte = first_byte + MAX_ENTRY_BYTES - 1
    -- An entry holds whole summaries, so it ends only before a row whose stamp has FIRST, the bit of value 2.
    while last_byte < #rows and string.byte(rows, last_byte + 9) % 4 < 2 do last_byte = last_byte + ROW_BYTES end
    append_entry(KEYS[1], KEYS[2], 1, ARGV[1], string.sub(rows, first_byte, last_byte))
    first_byte = last_byte + 1
  end
  local sequence_number = string.match(redis.call('GET', KEYS[2]), '^%d+')
  for _, key in ipairs(keys_with_deltas) do redis.call('HSET', key, 's', sequence_number) end
end
return conflicts
