# Passes a quickstart's output on, and fails unless its six losses fall to a twentieth.
{ print }
NR == 1 { first = $NF }
END { exit !(NR == 6 && $NF < first / 20) }
