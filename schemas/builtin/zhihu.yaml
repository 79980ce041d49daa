# Zhihu's 2019 expert finding data (biendata): predict whether a member answers a question after an invitation.
# The files have no header. Timestamps such as D3865-H22 are parsed as days and hours since 1970.
tables:
  invitations:
    path: invite_info_0926.txt
    header: false
    columns: {question_id: string, member_id: string, invited: string, answered: int}
    derive:
      invited_at: timestamp_seconds(86400 * int(regexp_extract(invited, 'D(\\d+)')) + 3600 * int(regexp_extract(invited, 'H(\\d+)')))
  questions:
    path: question_info_0926.txt
    header: false
    key: question_id
    null_values: "-1"
    columns:
      question_id: string
      asked: string
      title_characters: string
      title_words: array<string>
      description_characters: string
      description_words: array<string>
      topics: array<string>
    derive:
      asked_at: timestamp_seconds(86400 * int(regexp_extract(asked, 'D(\\d+)')) + 3600 * int(regexp_extract(asked, 'H(\\d+)')))
  members:
    path: member_info_0926.txt
    header: false
    key: member_id
    null_values: "-1"
    columns: {
      member_id: string, sex: string, keywords: string, creation_count: string, creation_heat: string,
      register_type: string, register_platform: string, frequency: string,
      binary_a: int, binary_b: int, binary_c: int, binary_d: int, binary_e: int,
      class_a: string, class_b: string, class_c: string, class_d: string, class_e: string,
      salt_score: double, followed: array<string>, interests: array<string>,
    }
    derive:
      interest_topics: transform(interests, pair -> substring_index(pair, ':', 1))
      interest_strengths: transform(interests, pair -> double(substring_index(pair, ':', -1)))
  answers:
    path: answer_info_0926.txt
    header: false
    optional: true
    time: written_at
    # `upvotes` and the columns after it were collected long after each answer, so features must not use them.
    columns: {
      answer_id: string, question_id: string, member_id: string, written: string, characters: string, words: string,
      is_good: int, is_recommended: int, is_in_roundtable: int, has_picture: int, has_video: int, length: int,
      upvotes: int, cancelled_upvotes: int, comments: int, collects: int, thanks: int, reports: int, unhelpful: int,
      downvotes: int,
    }
    derive:
      written_at: timestamp_seconds(86400 * int(regexp_extract(written, 'D(\\d+)')) + 3600 * int(regexp_extract(written, 'H(\\d+)')))

impressions:
  from: invitations
  join: [questions, members]
  key: [question_id, member_id, invited]
  time: invited_at
  user: member_id
  item: question_id
  label: answered

history: {refresh: 1d}

events:
  answers: {table: answers, user: member_id, item: question_id, length: 10}

features:
  # The TAFM paper's 16 categorical features, 7 numeric features and title.
  member: {category: member_id}
  question: {category: question_id}
  gender: {category: sex}
  visit_frequency: {category: frequency}
  binary_a: {category: binary_a}
  binary_b: {category: binary_b}
  binary_c: {category: binary_c}
  binary_d: {category: binary_d}
  binary_e: {category: binary_e}
  class_a: {category: class_a}
  class_b: {category: class_b}
  class_c: {category: class_c}
  class_d: {category: class_d}
  class_e: {category: class_e}
  hour: {calendar: hour}
  weekday: {calendar: weekday}
  salt: {number: salt_score}
  question_age: {number: (unix_seconds(invited_at) - unix_seconds(asked_at)) / 3600}
  title_length: {number: "coalesce(array_size(title_words), 0)"}
  description_length: {number: "coalesce(array_size(description_words), 0)"}
  followed_count: {number: "coalesce(array_size(followed), 0)"}
  topics_followed: {overlap: [topics, followed]}
  topics_of_interest: {overlap: [topics, interest_topics]}
  title: {text: title_words}
  # Additional features that the paper does not use.
  topics: {tags: topics}
  followed: {tags: followed}
  interests: {tags: interest_topics, weights: interest_strengths}
  member_rate: {feedback: member_id, prior_by: frequency, recency: true}
  question_rate: {feedback: question_id}
  member_answers: {count: member_id, of: answers, half_life: 14d, recency: true}
  question_answers: {count: question_id, of: answers}

contexts: {clicked: 10, unclicked: 10, fields: [question, topics]}

encoding: {transform: log}
split: {fractions: [0.8, 0.1, 0.1]}
model: {name: tafm}
