# Avito Context Ad Clicks (Kaggle, 2015), with Kaggle's file names. Daily files may add a suffix to the name.
tables:
  stream:
    path: trainSearchStream*.tsv
    columns: {SearchID: long, AdID: long, Position: int, ObjectType: int, HistCTR: double, IsClick: int}
  searches:
    path: SearchInfo*.tsv
    key: SearchID
    columns:
      SearchID: long
      SearchDate: timestamp
      IPID: long
      UserID: long
      IsUserLoggedOn: int
      SearchQuery: string
      LocationID: int
      CategoryID: int
      SearchParams: string
  users:
    path: UserInfo.tsv
    key: UserID
    columns: {UserID: long, UserAgentID: int, UserAgentOSID: int, UserDeviceID: int, UserAgentFamilyID: int}
  ads:
    path: AdsInfo.tsv
    key: AdID
    columns: {AdID: long, CategoryID: int, Params: string, Price: double, Title: string}
  categories:
    path: Category.tsv
    key: CategoryID
    columns: {CategoryID: int, Level: int, ParentCategoryID: int, SubcategoryID: int}
  locations:
    path: Location.tsv
    key: LocationID
    columns: {LocationID: int, Level: int, RegionID: int, CityID: int}
  visits:
    path: VisitsStream*.tsv
    optional: true
    time: ViewDate
    columns: {UserID: long, AdID: long, ViewDate: timestamp}

impressions:
  from: stream
  join:
    - searches
    - users
    - ads
    - {table: categories, on: ads.CategoryID, as: ad_category}
    - {table: categories, on: searches.CategoryID, as: search_category}
    - locations
  key: [SearchID, AdID, Position]
  time: SearchDate
  user: UserID
  item: AdID
  page: SearchID
  position: Position
  label: IsClick
  predict: ObjectType = 3

history: {refresh: 1d}

events:
  visited: {table: visits, user: UserID, item: AdID, length: 10}

features:
  # The fields of the DCIN paper, section 4.2.
  ad: {category: AdID}
  ad_position: {category: Position}
  ad_title: {text: Title}
  ad_price: {number: Price, in_page: true, encode: {transform: log}}
  ad_category: {category: ads.CategoryID}
  ad_category_level: {category: ad_category.Level}
  ad_parent_category: {category: ad_category.ParentCategoryID}
  ad_subcategory: {category: ad_category.SubcategoryID}
  # Params is neither JSON nor consistently quoted, so it is split before each numeric key.
  ad_params: {tags: "split(substring(Params, 2, length(Params) - 2), ', (?=[0-9]+:)')"}
  hist_ctr: {number: HistCTR, encode: {transform: log}}
  user: {category: UserID}
  ip: {category: IPID}
  logged_on: {category: IsUserLoggedOn}
  user_agent: {category: UserAgentID}
  user_os: {category: UserAgentOSID}
  user_device: {category: UserDeviceID}
  user_agent_family: {category: UserAgentFamilyID}
  search_query: {text: SearchQuery}
  search_location: {category: searches.LocationID}
  search_location_level: {category: locations.Level}
  search_region: {category: RegionID}
  search_city: {category: CityID}
  search_category: {category: searches.CategoryID}
  search_category_level: {category: search_category.Level}
  search_parent_category: {category: search_category.ParentCategoryID}
  search_subcategory: {category: search_category.SubcategoryID}
  search_params: {tags: "split(substring(SearchParams, 2, length(SearchParams) - 2), ', (?=[0-9]+:)')"}
  # Additional features that the paper does not use.
  hour: {calendar: hour}
  weekday: {calendar: weekday}
  page_size: {page: size}
  query_in_title: {overlap: [SearchQuery, Title]}
  category_pair: {cross: [ads.CategoryID, searches.CategoryID]}
  ad_ctr: {feedback: AdID, prior_by: ad_category.ParentCategoryID, half_life: 7d}
  user_ctr: {feedback: UserID, recency: true}
  user_ad_ctr: {feedback: [UserID, AdID]}
  category_visits: {count: [UserID, ads.CategoryID], of: visited}

contexts:
  page: 4
  clicked: 20
  unclicked: 20
  fields: [ad, ad_title, ad_price, ad_category]

split: {fractions: [0.5, 0.25, 0.25]}
model: {name: dcin-attention}
train: {learning_rate: 0.003}
submission: {id: ID, score: IsClick}
