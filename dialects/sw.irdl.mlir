// The `sw` dialect. Stock mlir-opt reads our IR when given --irdl-file=<this file>.
// scripts/write-irdl generates it from the classes in ops/, which also have the rules for shapes and layouts.
//
// An IRDL constraint binds a single type or attribute, so each operand has a constraint of its own,
// and a list of operands is a row of optional ones.
// IRDL has no optional attributes: those, such as `precision` on matmul, go undeclared.
irdl.dialect @sw {
  irdl.attribute @strides {
    %strides = irdl.base "#builtin.array"
    irdl.parameters(strides: %strides)
  }

  irdl.operation @matmul {
    %a = irdl.base "!builtin.tensor"
    %b = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(a: %a, b: %b)
    irdl.results(result: %result)
  }

  irdl.operation @conv {
    %x = irdl.base "!builtin.tensor"
    %weight = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %strides = irdl.base "#builtin.dense_array"
    %dilations = irdl.base "#builtin.dense_array"
    %low = irdl.any
    %high = irdl.any
    %groups = irdl.base "#builtin.integer"
    irdl.operands(x: %x, weight: %weight)
    irdl.results(result: %result)
    irdl.attributes {"strides" = %strides, "dilations" = %dilations, "low" = %low, "high" = %high, "groups" = %groups}
  }

  irdl.operation @attention {
    %q = irdl.base "!builtin.tensor"
    %k = irdl.base "!builtin.tensor"
    %v = irdl.base "!builtin.tensor"
    %others0 = irdl.base "!builtin.tensor"
    %others1 = irdl.base "!builtin.tensor"
    %others2 = irdl.base "!builtin.tensor"
    %others3 = irdl.base "!builtin.tensor"
    %others4 = irdl.base "!builtin.tensor"
    %others5 = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %score = irdl.base "#builtin.symbol_ref"
    irdl.operands(q: %q, k: %k, v: %v, others0: optional %others0, others1: optional %others1, others2: optional %others2, others3: optional %others3, others4: optional %others4, others5: optional %others5)
    irdl.results(result: %result)
    irdl.attributes {"score" = %score}
  }

  irdl.operation @constant {
    %result = irdl.base "!builtin.tensor"
    %value = irdl.base "#builtin.dense_int_or_fp_elements"
    irdl.results(result: %result)
    irdl.attributes {"value" = %value}
  }

  irdl.operation @weight {
    %result = irdl.base "!builtin.tensor"
    %file = irdl.base "#builtin.string"
    %offset = irdl.base "#builtin.integer"
    irdl.results(result: %result)
    irdl.attributes {"file" = %file, "offset" = %offset}
  }

  irdl.operation @row {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %loop = irdl.base "#builtin.integer"
    irdl.operands(x: %x)
    irdl.results(result: %result)
    irdl.attributes {"loop" = %loop}
  }

  irdl.operation @state {
    %initial = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %loop = irdl.base "#builtin.integer"
    %number = irdl.base "#builtin.integer"
    %steps = irdl.any
    irdl.operands(initial: %initial)
    irdl.results(result: %result)
    irdl.attributes {"loop" = %loop, "number" = %number, "steps" = %steps}
  }

  irdl.operation @carry {
    %state = irdl.base "!builtin.tensor"
    %value = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(state: %state, value: %value)
    irdl.results(result: %result)
  }

  irdl.operation @stack {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %loop = irdl.base "#builtin.integer"
    %steps = irdl.any
    irdl.operands(x: %x)
    irdl.results(result: %result)
    irdl.attributes {"loop" = %loop, "steps" = %steps}
  }

  irdl.operation @unary {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %kind = irdl.base "#builtin.string"
    irdl.operands(x: %x)
    irdl.results(result: %result)
    irdl.attributes {"kind" = %kind}
  }

  irdl.operation @binary {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %kind = irdl.base "#builtin.string"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
    irdl.attributes {"kind" = %kind}
  }

  irdl.operation @where {
    %condition = irdl.base "!builtin.tensor"
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(condition: %condition, x: %x, y: %y)
    irdl.results(result: %result)
  }

  irdl.operation @cast {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %result)
  }

  irdl.operation @bitcast {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %result)
  }

  irdl.operation @contiguous {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %result)
  }

  irdl.operation @check {
    %condition = irdl.base "!builtin.tensor"
    %value = irdl.base "!builtin.tensor"
    %limit = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %message = irdl.base "#builtin.string"
    irdl.operands(condition: %condition, value: %value, limit: %limit)
    irdl.results(result: %result)
    irdl.attributes {"message" = %message}
  }

  irdl.operation @iota {
    %result = irdl.base "!builtin.tensor"
    %axis = irdl.base "#builtin.integer"
    irdl.results(result: %result)
    irdl.attributes {"axis" = %axis}
  }

  irdl.operation @size {
    %result = irdl.base "!builtin.tensor"
    %value = irdl.any
    irdl.results(result: %result)
    irdl.attributes {"value" = %value}
  }

  irdl.operation @pad {
    %x = irdl.base "!builtin.tensor"
    %fill = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %low = irdl.any
    %high = irdl.any
    irdl.operands(x: %x, fill: %fill)
    irdl.results(result: %result)
    irdl.attributes {"low" = %low, "high" = %high}
  }

  irdl.operation @concat {
    %x = irdl.base "!builtin.tensor"
    %y = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %axis = irdl.base "#builtin.integer"
    irdl.operands(x: %x, y: %y)
    irdl.results(result: %result)
    irdl.attributes {"axis" = %axis}
  }

  irdl.operation @gather {
    %x = irdl.base "!builtin.tensor"
    %indices = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %axis = irdl.base "#builtin.integer"
    irdl.operands(x: %x, indices: %indices)
    irdl.results(result: %result)
    irdl.attributes {"axis" = %axis}
  }

  irdl.operation @recurrence {
    %initial = irdl.base "!builtin.tensor"
    %weight = irdl.base "!builtin.tensor"
    %others0 = irdl.base "!builtin.tensor"
    %others1 = irdl.base "!builtin.tensor"
    %others2 = irdl.base "!builtin.tensor"
    %others3 = irdl.base "!builtin.tensor"
    %others4 = irdl.base "!builtin.tensor"
    %others5 = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %cell = irdl.base "#builtin.symbol_ref"
    %steps = irdl.any
    irdl.operands(initial: %initial, weight: %weight, others0: optional %others0, others1: optional %others1, others2: optional %others2, others3: optional %others3, others4: optional %others4, others5: optional %others5)
    irdl.results(result: %result)
    irdl.attributes {"cell" = %cell, "steps" = %steps}
  }

  irdl.operation @reduce {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %axes = irdl.base "#builtin.dense_array"
    %kind = irdl.base "#builtin.string"
    irdl.operands(x: %x)
    irdl.results(result: %result)
    irdl.attributes {"axes" = %axes, "kind" = %kind}
  }

  irdl.operation @layernorm {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %axes = irdl.base "#builtin.dense_array"
    %epsilon = irdl.base "#builtin.float"
    %centered = irdl.base "#builtin.integer"
    irdl.operands(x: %x)
    irdl.results(result: %result)
    irdl.attributes {"axes" = %axes, "epsilon" = %epsilon, "centered" = %centered}
  }

  irdl.operation @softmax {
    %x = irdl.base "!builtin.tensor"
    %visible = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %axes = irdl.base "#builtin.dense_array"
    irdl.operands(x: %x, visible: optional %visible)
    irdl.results(result: %result)
    irdl.attributes {"axes" = %axes}
  }

  irdl.operation @log_softmax {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %axes = irdl.base "#builtin.dense_array"
    irdl.operands(x: %x)
    irdl.results(result: %result)
    irdl.attributes {"axes" = %axes}
  }

  irdl.operation @scan {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %axis = irdl.base "#builtin.integer"
    %kind = irdl.base "#builtin.string"
    irdl.operands(x: %x)
    irdl.results(result: %result)
    irdl.attributes {"axis" = %axis, "kind" = %kind}
  }

  irdl.operation @pool {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %kind = irdl.base "#builtin.string"
    %window = irdl.base "#builtin.dense_array"
    %strides = irdl.base "#builtin.dense_array"
    %dilations = irdl.base "#builtin.dense_array"
    %low = irdl.any
    %high = irdl.any
    irdl.operands(x: %x)
    irdl.results(result: %result)
    irdl.attributes {"kind" = %kind, "window" = %window, "strides" = %strides, "dilations" = %dilations, "low" = %low, "high" = %high}
  }

  irdl.operation @sort {
    %keys = irdl.base "!builtin.tensor"
    %order = irdl.base "!builtin.tensor"
    %level = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %count = irdl.any
    %descending = irdl.base "#builtin.integer"
    %merge = irdl.base "#builtin.integer"
    irdl.operands(keys: %keys, order: %order, level: optional %level)
    irdl.results(result: %result)
    irdl.attributes {"count" = %count, "descending" = %descending, "merge" = %merge}
  }

  irdl.operation @search {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %count = irdl.any
    irdl.operands(x: %x)
    irdl.results(result: %result)
    irdl.attributes {"count" = %count}
  }

  irdl.operation @segment_reduce {
    %x = irdl.base "!builtin.tensor"
    %starts = irdl.base "!builtin.tensor"
    %ends = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %kind = irdl.base "#builtin.string"
    irdl.operands(x: %x, starts: %starts, ends: %ends)
    irdl.results(result: %result)
    irdl.attributes {"kind" = %kind}
  }

  irdl.operation @update {
    %buffer = irdl.base "!builtin.tensor"
    %rows = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %axis = irdl.base "#builtin.integer"
    %position = irdl.any
    irdl.operands(buffer: %buffer, rows: %rows)
    irdl.results(result: %result)
    irdl.attributes {"axis" = %axis, "position" = %position}
  }

  irdl.operation @transpose {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %permutation = irdl.base "#builtin.dense_array"
    irdl.operands(x: %x)
    irdl.results(result: %result)
    irdl.attributes {"permutation" = %permutation}
  }

  irdl.operation @broadcast {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %result)
  }

  irdl.operation @slice {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    %starts = irdl.any
    %steps = irdl.base "#builtin.dense_array"
    irdl.operands(x: %x)
    irdl.results(result: %result)
    irdl.attributes {"starts" = %starts, "steps" = %steps}
  }

  irdl.operation @reshape {
    %x = irdl.base "!builtin.tensor"
    %result = irdl.base "!builtin.tensor"
    irdl.operands(x: %x)
    irdl.results(result: %result)
  }
}
