-- Adds or removes a batch of one matrix's pairs, in both the set-to-item and the item-to-set hash. Idempotent.
-- KEYS (one slot): catalogue, numbers, items, matrices, removals; then the matrix's members, sets, degrees.
-- ARGV: the storage format, "add" | "remove" | "register", the matrix's name; then a set id and an item id per pair.
-- Returns the stored format. If that is newer than ARGV[1], nothing is written.
local catalogue_key = KEYS[1]
local numbers_key = KEYS[2]
local items_key = KEYS[3]
local matrices_key = KEYS[4]
local removals_key = KEYS[5]
local degrees_key = KEYS[8]
local action = ARGV[2]
local matrix = ARGV[3]
local stored_format, checkpoint = unpack(redis.call('HMGET', catalogue_key, 'format', 'newest'))
if stored_format and tonumber(stored_format) > tonumber(ARGV[1]) then return tonumber(stored_format) end

-- A row is a string of tokens, stored as a trie of chunks. A chunk that exceeds max_bytes is replaced by SPLIT_MARKER,
-- and its tokens move to 16 children, by the next hex digit of their SHA-1. A change therefore rewrites a few small
-- chunks, whatever the row's length. Each table below buffers the chunks of one Redis hash.
local SPLIT_MARKER = '+'
local HEX_DIGITS = '0123456789abcdef'
local members = {key = KEYS[6], chunks = {}, dirty = {}, max_bytes = 2048, alignment = 4, pattern = '....'}
local sets = {key = KEYS[7], chunks = {}, dirty = {}, max_bytes = 1024, alignment = 1, pattern = '\255[^\254]*\254'}
local digests = {}
local remaining_moves = 500 -- bounds the script's run time; further full chunks are split by a later insert

local function get_child_field(field, depth, token)
  digests[token] = digests[token] or redis.sha1hex(token)
  return field .. '\255' .. string.sub(digests[token], depth, depth)
end

local function get_chunk(hash, field)
  hash.chunks[field] = hash.chunks[field] or redis.call('HGET', hash.key, field) or ''
  return hash.chunks[field]
end

local function set_chunk(hash, field, chunk)
  hash.chunks[field] = chunk
  hash.dirty[field] = true
end

-- Returns the 1-based offset of the token, or nil.
local function find_token(hash, chunk, token)
  local offset = string.find(chunk, token, 1, true)
  while offset and (offset - 1) % hash.alignment ~= 0 do offset = string.find(chunk, token, offset + 1, true) end
  return offset
end

-- Returns whether the token was absent.
local function insert_token(hash, field, token, depth)
  local chunk = get_chunk(hash, field)
  if chunk == SPLIT_MARKER then return insert_token(hash, get_child_field(field, depth, token), token, depth + 1) end
  if find_token(hash, chunk, token) then return false end
  if #chunk < hash.max_bytes or #chunk < 8 * #token or remaining_moves <= 0 then
    set_chunk(hash, field, chunk .. token)
  else
    set_chunk(hash, field, SPLIT_MARKER)
    for moved_token in string.gmatch(chunk .. token, hash.pattern) do
      local child_field = get_child_field(field, depth, moved_token)
      remaining_moves = remaining_moves - 1
      set_chunk(hash, child_field, (hash.chunks[child_field] or '') .. moved_token)
    end
  end
  return true
end

-- Returns a true value if the token was present. A split chunk is deleted when its last child becomes empty.
local function remove_token(hash, field, token, depth)
  local chunk = get_chunk(hash, field)
  if chunk ~= SPLIT_MARKER then
    local offset = find_token(hash, chunk, token)
    if offset then set_chunk(hash, field, string.sub(chunk, 1, offset - 1) .. string.sub(chunk, offset + #token)) end
    return offset
  end
  local child_field = get_child_field(field, depth, token)
  local was_present = remove_token(hash, child_field, token, depth + 1)
  if get_chunk(hash, child_field) ~= '' then return was_present end
  for i = 1, 16 do
    if get_chunk(hash, field .. '\255' .. string.sub(HEX_DIGITS, i, i)) ~= '' then return was_present end
  end
  set_chunk(hash, field, '')
  return was_present
end

local function flush_chunks(hash)
  local fields_and_values = {}
  for field in pairs(hash.dirty) do
    local chunk = hash.chunks[field]
    if chunk == '' then
      redis.call('HDEL', hash.key, field)
    else
      fields_and_values[#fields_and_values + 1] = field
      fields_and_values[#fields_and_values + 1] = chunk
    end
  end
  if #fields_and_values > 0 then redis.call('HSET', hash.key, unpack(fields_and_values)) end
end

-- Assigns the next item number to an id, and returns it as four little-endian bytes. Each catalogue entry starts with
-- a chained hash of all the entries up to it.
local function assign_number(id)
  local value = 0
  if checkpoint then
    local byte0, byte1, byte2, byte3 = string.byte(checkpoint, 1, 4)
    value = byte0 + 256 * (byte1 + 256 * (byte2 + 256 * byte3)) + 1
  end
  local number = string.char(
    value % 256, math.floor(value / 256) % 256, math.floor(value / 65536) % 256, math.floor(value / 16777216))
  local chained_hash = string.sub(redis.sha1hex((checkpoint and string.sub(checkpoint, 5) or '') .. id), 1, 16)
  checkpoint = number .. chained_hash
  redis.call('HSET', catalogue_key, number, chained_hash .. id, 'newest', checkpoint, 'format', ARGV[1])
  redis.call('HSET', numbers_key, id, number)
  return number
end

local item_ids = {}
local number_by_id = {}
for i = 5, #ARGV, 2 do
  if not number_by_id[ARGV[i]] then
    item_ids[#item_ids + 1] = ARGV[i]
    number_by_id[ARGV[i]] = true
  end
end
if action ~= 'remove' then redis.call('SADD', items_key, unpack(item_ids)) end
if action == 'add' then redis.call('SADD', matrices_key, matrix) end
for i, number in ipairs(redis.call('HMGET', numbers_key, unpack(item_ids))) do
  number_by_id[item_ids[i]] = number or action ~= 'remove' and assign_number(item_ids[i])
end

local degree_deltas = {}
for i = 4, #ARGV, 2 do
  local set_id = ARGV[i]
  local number = number_by_id[ARGV[i + 1]]
  if action == 'add' and insert_token(members, set_id, number, 1) then
    insert_token(sets, number, '\255' .. set_id .. '\254', 1)
    degree_deltas[number] = (degree_deltas[number] or 0) + 1
  elseif action == 'remove' and number and remove_token(members, set_id, number, 1) then
    remove_token(sets, number, '\255' .. set_id .. '\254', 1)
    degree_deltas[number] = (degree_deltas[number] or 0) - 1
    redis.call('RPUSH', removals_key, number .. matrix .. '\255' .. set_id)
  end
end
for number, delta in pairs(degree_deltas) do
  if redis.call('HINCRBY', degrees_key, number, string.format('%d', delta)) == 0 then
    redis.call('HDEL', degrees_key, number)
  end
end
flush_chunks(members)
flush_chunks(sets)
return tonumber(ARGV[1])
