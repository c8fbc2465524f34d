-- Stores a page some time after it was served, unless its user has been forgotten since.
-- KEYS: the user document, then those of `append_page`. ARGV: those of `append_page`.
if tonumber(redis.call('HGET', KEYS[1], 'z') or '-1') < tonumber(ARGV[2]) then append_page(2, 1) end
