-- Applies one operation to a digest set in each of several user documents of one partition.
-- KEYS: the partition's user set; then the documents.
-- ARGV: the set's field, the operation, and a new version; then for each document: the user's digest, the id to store
--   or "", and the digests.
-- Returns for each document those of its digests that were members before, if the operation is 'find'.
local operation = ARGV[2]
local results = {}
for index = 2, #KEYS do
  local key = KEYS[index]
  local user, user_id, digests = ARGV[3 * index - 2], ARGV[3 * index - 1], ARGV[3 * index]
  local members = apply_operation(key, ARGV[1], 0, digests, operation)
  local is_changed = (operation == 'add' and #members < #digests) or (operation == 'remove' and #members > 0)
  if user_id ~= '' and redis.call('HSETNX', key, 'n', user_id) == 1 then is_changed = true end
  if is_changed and redis.call('HSET', key, 'v', ARGV[3]) == 1 then redis.call('SADD', KEYS[1], user) end
  results[index - 1] = operation == 'find' and members or ''
end
return results
