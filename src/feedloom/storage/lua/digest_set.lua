-- A digest set is a trie of hash fields; see `storage/digest_sets.py`. Every list of digests is sorted and concatenated.
local DIGEST_BYTES = 16
local MAX_LEAF_BYTES = 32752
local BRANCH = '*'

-- Returns the offset in `leaf` of the first digest that is not less than `digest`. Lua's `<` would follow the locale.
local function find_offset(leaf, digest)
  local low, high = 0, #leaf / DIGEST_BYTES
  while low < high do
    local middle = math.floor((low + high) / 2)
    local index, difference = 0, 0
    while difference == 0 and index < DIGEST_BYTES do
      index = index + 1
      difference = string.byte(leaf, middle * DIGEST_BYTES + index) - string.byte(digest, index)
    end
    if difference < 0 then low = middle + 1 else high = middle end
  end
  return low * DIGEST_BYTES
end

local function get_hex_digit(digests, offset, depth)
  local byte = string.byte(digests, offset + 1 + math.floor(depth / 2))
  return depth % 2 == 0 and math.floor(byte / 16) or byte % 16
end

local function has_children(key, field)
  for digit = 0, 15 do
    if redis.call('HEXISTS', key, string.format('%s.%x', field, digit)) == 1 then return true end
  end
  return false
end

-- Applies `operation`, which is 'add', 'remove' or 'find', to the node `field` at `depth`.
-- Returns those of `digests` that were members before.
local function apply_operation(key, field, depth, digests, operation)
  local node = redis.call('HGET', key, field) or ''
  local members = {}
  if node == BRANCH then
    local start = 0
    for stop = DIGEST_BYTES, #digests, DIGEST_BYTES do
      local digit = get_hex_digit(digests, start, depth)
      if stop == #digests or get_hex_digit(digests, stop, depth) ~= digit then
        local child = string.format('%s.%x', field, digit)
        members[#members + 1] = apply_operation(key, child, depth + 1, string.sub(digests, start + 1, stop), operation)
        start = stop
      end
    end
    if operation == 'remove' and not has_children(key, field) then redis.call('HDEL', key, field) end
    return table.concat(members)
  end
  local pieces = {}
  local copied_bytes = 0
  for start = 1, #digests, DIGEST_BYTES do
    local digest = string.sub(digests, start, start + DIGEST_BYTES - 1)
    local offset = find_offset(node, digest)
    local is_member = string.sub(node, offset + 1, offset + DIGEST_BYTES) == digest
    if is_member then members[#members + 1] = digest end
    if operation == (is_member and 'remove' or 'add') then
      pieces[#pieces + 1] = string.sub(node, copied_bytes + 1, offset) .. (is_member and '' or digest)
      copied_bytes = is_member and offset + DIGEST_BYTES or offset
    end
  end
  if #pieces > 0 then
    local leaf = table.concat(pieces) .. string.sub(node, copied_bytes + 1)
    if leaf == '' then
      redis.call('HDEL', key, field)
    elseif #leaf <= MAX_LEAF_BYTES then
      redis.call('HSET', key, field, leaf)
    else
      redis.call('HSET', key, field, BRANCH)
      apply_operation(key, field, depth, leaf, 'add')
    end
  end
  return table.concat(members)
end

