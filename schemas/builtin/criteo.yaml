# Criteo Display Advertising Challenge (2014). The file has no header and no timestamps, but is sorted by time.
tables:
  train:
    path: train.txt
    header: false
    row_number: row
    columns: {
      Label: int, I1: long, I2: long, I3: long, I4: long, I5: long, I6: long, I7: long,
      I8: long, I9: long, I10: long, I11: long, I12: long, I13: long, C1: string, C2: string,
      C3: string, C4: string, C5: string, C6: string, C7: string, C8: string, C9: string, C10: string,
      C11: string, C12: string, C13: string, C14: string, C15: string, C16: string, C17: string, C18: string,
      C19: string, C20: string, C21: string, C22: string, C23: string, C24: string, C25: string, C26: string,
    }

impressions: {from: train, key: row, label: Label}
history: {refresh: 5000rows}

features:
  i1: {number: I1}
  i2: {number: I2}
  i3: {number: I3}
  i4: {number: I4}
  i5: {number: I5}
  i6: {number: I6}
  i7: {number: I7}
  i8: {number: I8}
  i9: {number: I9}
  i10: {number: I10}
  i11: {number: I11}
  i12: {number: I12}
  i13: {number: I13}
  c1: {category: C1}
  c2: {category: C2}
  c3: {category: C3}
  c4: {category: C4}
  c5: {category: C5}
  c6: {category: C6}
  c7: {category: C7}
  c8: {category: C8}
  c9: {category: C9}
  c10: {category: C10}
  c11: {category: C11}
  c12: {category: C12}
  c13: {category: C13}
  c14: {category: C14}
  c15: {category: C15}
  c16: {category: C16}
  c17: {category: C17}
  c18: {category: C18}
  c19: {category: C19}
  c20: {category: C20}
  c21: {category: C21}
  c22: {category: C22}
  c23: {category: C23}
  c24: {category: C24}
  c25: {category: C25}
  c26: {category: C26}
  c1_ctr: {feedback: C1}
  c2_ctr: {feedback: C2}
  c3_ctr: {feedback: C3}
  c4_ctr: {feedback: C4}
  c5_ctr: {feedback: C5}
  c6_ctr: {feedback: C6}
  c7_ctr: {feedback: C7}
  c8_ctr: {feedback: C8}
  c9_ctr: {feedback: C9}
  c10_ctr: {feedback: C10}
  c11_ctr: {feedback: C11}
  c12_ctr: {feedback: C12}
  c13_ctr: {feedback: C13}
  c14_ctr: {feedback: C14}
  c15_ctr: {feedback: C15}
  c16_ctr: {feedback: C16}
  c17_ctr: {feedback: C17}
  c18_ctr: {feedback: C18}
  c19_ctr: {feedback: C19}
  c20_ctr: {feedback: C20}
  c21_ctr: {feedback: C21}
  c22_ctr: {feedback: C22}
  c23_ctr: {feedback: C23}
  c24_ctr: {feedback: C24}
  c25_ctr: {feedback: C25}
  c26_ctr: {feedback: C26}

encoding: {transform: log_squared}
split: {fractions: [0.65, 0.1, 0.25]}
