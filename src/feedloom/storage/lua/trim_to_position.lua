-- Precedes trim_log.lua, to delete the entries before the position and keep the others as they are.
local first_kept_id = ARGV[1]

local function rewrite_payload(_, payload) return payload end

